"""Checks the records that are not a node's values."""

from collections import defaultdict

from layerdiff.analysis.binding import Binding
from layerdiff.analysis.side_checks.loaded_weights import PREFIX, check_weights
from layerdiff.analysis.side_checks.result import Expected, SideResult
from layerdiff.analysis.side_checks.sampling import Sampling
from layerdiff.analysis.side_checks.statistics import check_statistics
from layerdiff.models.model import Model
from layerdiff.trace.trace import Record


def check_extras(binding: Binding, model: Model, expected: Expected) -> SideResult:
    result = SideResult()
    values: dict[str, list[Record]] = defaultdict(list)
    statistics: dict[str, list[Record]] = defaultdict(list)
    for name, record in binding.extras:
        (statistics if "statistics" in record.attributes else values)[name].append(record)
    check_weights({name: each[0] for name, each in values.items() if name.startswith(PREFIX)}, binding, model, result)
    check_statistics(statistics, binding, model, expected, result)
    sampling = Sampling(binding, model, expected, result)
    sampling.check_probabilities(values["token_probs"])
    sampling.check_choices([record for record in values["next_token"] if "generated" not in record.attributes])
    for record in values["next_token"]:
        if "generated" in record.attributes:
            sampling.check_generated(record)
    return result
