"""Selects the fastest candidate engine that passes the parity check."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

from meanflow_serve.engines.failures import raise_if_programming_error
from meanflow_serve.engines.timing import EngineTiming
from meanflow_serve.errors import (
    MeanFlowError,
    NonFiniteImageError,
    describe_root_cause,
    is_disk_full_error,
)
from meanflow_serve.export.options import Candidate

log = logging.getLogger(__name__)

# A candidate replaces an earlier one only if it saves this fraction of the time. Without the
# margin, timing noise would give identical hosts different exports.
MIN_ENGINE_SAVING = 0.1

# Builds a candidate, and raises unless it passes the parity check. Returns the timing of the
# selected precision, followed by those of the other precisions that were tried.
TimingFunction = Callable[[Candidate], Sequence[EngineTiming]]


def select_candidate(
    groups: Sequence[Sequence[Candidate]], get_timings: TimingFunction
) -> tuple[Candidate, list[EngineTiming]]:
    """Returns the fastest candidate of the first group in which one passes, and all its timings.

    Each engine is compared in the first of its precisions that passes.
    """
    for group in groups:
        timings: dict[Candidate, Sequence[EngineTiming]] = {}
        for candidate in group:
            if any(replace(other, precision=candidate.precision) == candidate for other in timings):
                continue
            try:
                timings[candidate] = get_timings(candidate)
            except Exception as error:
                raise_if_programming_error(error)
                # A non-finite float32 reference or a full disk is not specific to this engine.
                if isinstance(error, NonFiniteImageError) or is_disk_full_error(error):
                    raise
                log.debug("%s failed.", candidate, exc_info=True)
                if not timings and candidate == groups[-1][-1]:
                    raise MeanFlowError(
                        f"Cannot use {candidate}: {describe_root_cause(error)}"
                    ) from error
                log.warning("Not using %s: %s", candidate, describe_root_cause(error))
        if timings:
            selected = _find_fastest(timings)
            return selected, [*timings.pop(selected), *chain(*timings.values())]
    raise ValueError("groups is empty")


def _find_fastest(timings: dict[Candidate, Sequence[EngineTiming]]) -> Candidate:
    fastest, *others = timings
    for candidate in others:
        saving = timings[candidate][0].compute_saving(timings[fastest][0])
        preferred = candidate if saving >= MIN_ENGINE_SAVING else fastest
        log.info(
            "Preferring %s: %s takes %.0f%% of the time of %s; the threshold is %.0f%%.",
            *(preferred, candidate, 100 * (1 - saving), fastest, 100 * (1 - MIN_ENGINE_SAVING)),
        )
        fastest = preferred
    return fastest
