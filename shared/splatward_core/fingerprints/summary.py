"""A trace as sentences and as JSON."""

import math
from typing import Any

import numpy as np

from .matching import compute_scale_factor
from .tracing import Instance, Match, Trace

NOT_CLEARED_SENTENCE = (
    "This does not clear the file: a retraining or heavy noise removes a fingerprint, and a copy that was delivered"
    " without a recipient has none."
)

_MIN_LOG10_PROBABILITY = -300  # a lower probability would round to zero, which is not a bound


def format_probability(trace: Trace, match: Match) -> str:
    """Return the bound on the false-match probability, rounded up to a power of ten."""
    return f"1e{math.ceil(max(trace.compute_log10_probability(match), _MIN_LOG10_PROBABILITY))}"


def summarize_instance(instance: Instance) -> dict[str, Any]:
    """Return which asset was found, how much of it, and under which transform."""
    matrix = instance.alignment.matrix
    return {
        "asset": instance.deliveries[0].asset_name,
        "count": len(instance.reference.cloud),
        "matched_count": int(np.count_nonzero(instance.alignment.is_confirmed)),
        "scale": compute_scale_factor(matrix),
        "mirrored": bool(np.linalg.det(matrix[:3, :3]) < 0),
        "matrix": matrix.tolist(),
    }


def list_relevant_instances(trace: Trace) -> list[Instance]:
    """Return the instances that have a match or, if none has, each asset's largest."""
    if trace.matches:
        return list(dict.fromkeys(match.instance for match in trace.matches))
    largest_instances: dict[str, Instance] = {}
    for instance in trace.instances:
        largest_instances.setdefault(instance.deliveries[0].asset_name, instance)
    return list(largest_instances.values())


def describe_trace(trace: Trace, suspect_name: str) -> list[str]:
    """Return the verdict, followed by the sentences that support it."""
    if not trace.asset_count:
        return [
            "No match: this machine's registry holds no delivery with a recipient. If you delivered from another"
            " machine, copy its registry here.",
            NOT_CLEARED_SENTENCE,
        ]
    if not trace.instances:
        return [f"No match: no delivered asset was found in {suspect_name}.", NOT_CLEARED_SENTENCE]
    sentences = [
        f"Match: {match.delivery.recipient.name}, who received {match.delivery.asset_name} on"
        f" {match.delivery.date}. The score is z = {match.z_score:.1f}, and the probability of a false"
        f" match is under {format_probability(trace, match)}."
        for match in trace.matches
    ]
    if not trace.matches:
        sentences += [f"No match: no recipient's fingerprint was found in {suspect_name}.", NOT_CLEARED_SENTENCE]
    if len(trace.matches) > 1:
        sentences.append("The file combines the copies of these recipients.")
    for summary in map(summarize_instance, list_relevant_instances(trace)):
        sentences.append(
            f"{suspect_name} holds {summary['matched_count']:,} of the {summary['count']:,} Gaussians of"
            f" {summary['asset']}."
        )
    return sentences


def summarize_trace(trace: Trace, suspect_name: str) -> dict[str, Any]:
    """Return the JSON-serializable result, which holds no key and names only the matching recipients."""
    matches = [
        {
            "recipient": match.delivery.recipient.name,
            "z_score": match.z_score,
            "false_match_probability": 10 ** max(trace.compute_log10_probability(match), _MIN_LOG10_PROBABILITY),
            "asset": match.delivery.asset_name,
            "time": match.delivery.time,
        }
        for match in trace.matches
    ]
    return {
        "matches": matches,
        "assets": [summarize_instance(instance) for instance in list_relevant_instances(trace)],
        "test_count": sum(len(instance.z_scores) for instance in trace.instances),
        "report": describe_trace(trace, suspect_name),
        "notices": list(trace.notices),
    }
