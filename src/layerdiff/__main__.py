"""`python -m layerdiff`"""

from layerdiff.cli import main

main()
