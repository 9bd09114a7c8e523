"""The property: damaged input gives a result or an InputError, in bounded time and memory."""

import resource
import signal
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random

import layerdiff
from fuzzing.damage import damaged


class Overrun(KeyboardInterrupt):
    """No handler in layerdiff may take it for damage."""


@dataclass(frozen=True)
class Trial:
    outcome: str
    """`accepted`, `refused` or `failed`."""
    detail: str = ""


@contextmanager
def capped(seconds=10.0, memory=1 << 30):
    """CPU seconds, so that a busy machine changes nothing, and bytes beyond those in use."""

    def overrun(*_):
        raise Overrun(f"no end after {seconds} s")

    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_DATA)
    handler = signal.signal(signal.SIGPROF, overrun)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + memory, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)


def run_trial(target, seed):
    random = Random(seed)
    victim = random.choice(target.files)
    good = victim.read_bytes()
    victim.write_bytes(damaged(good, random))
    parsed = False
    try:
        with capped():
            str(target.uses[0]())
            parsed = True
            if target.uses[1:]:
                str(random.choice(target.uses[1:])())
    except layerdiff.InputError as error:
        message = str(error)
        # Options have no file to name. Past the parser, the input may only fail to fit another.
        named = parsed or len(target.uses) == 1 or victim.name in message or str(victim.parent) in message
        if not named or "fit in memory" in message:
            return Trial("failed", f"{victim.name} was refused with: {message}")
        return Trial("refused", message)
    except BaseException as error:
        if type(error) is KeyboardInterrupt:
            raise
        return Trial("failed", "".join(traceback.format_exception(error, limit=-3)))
    finally:
        victim.write_bytes(good)
    return Trial("accepted")
