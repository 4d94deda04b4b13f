"""Tracing a suspect: find the registry's assets in it, and test the key of each of their recipients."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..formats.validation import DamagedDataError
from ..rpc.protocol import ProgressCallback, Status
from .cloud import Cloud
from .descriptors import ALL_DESCRIPTORS, NEIGHBORHOOD_DESCRIPTOR, QUICK_DESCRIPTORS, Descriptor
from .embedding import Reference
from .matching import Alignment, pair_gaussians
from .registration import SuspectIndex
from .registry import Delivery, Registry, normalize_name
from .scoring import compute_log10_probability, compute_min_z_score, compute_weights, compute_z_scores

MAX_FALSE_MATCH_PROBABILITY = 1e-6  # that a trace names anyone whose copy had no part in the suspect

_MIN_SUSPECT_SIZE = 12  # Gaussians

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Instance:
    """One occurrence of a delivered asset in the suspect, and the score of each of its K recipients."""

    reference: Reference
    alignment: Alignment
    deliveries: Sequence[Delivery]  # the first to each recipient
    z_scores: np.ndarray  # [K]


class Match(NamedTuple):
    """A recipient whose fingerprint the suspect carries."""

    delivery: Delivery
    z_score: float
    instance: Instance


@dataclass(frozen=True)
class Trace:
    """The outcome of a trace."""

    instances: Sequence[Instance]  # the one with the most Gaussians first
    matches: Sequence[Match]  # the best first, and one for each name
    asset_count: int  # in the registry
    notices: Sequence[str]

    @property
    def test_count(self) -> int:
        """The number of scores, over all assets, alignments and recipients."""
        return _count_tests(self.instances)

    @property
    def min_z_score(self) -> float:
        """The lowest score that counts as a match."""
        return compute_min_z_score(MAX_FALSE_MATCH_PROBABILITY, self.test_count)

    def compute_log10_probability(self, match: Match) -> float:
        """Return the base-10 logarithm of the bound on the probability that a wrong key scores as `match` does."""
        return compute_log10_probability(match.z_score, self.test_count)


def _count_tests(instances: Sequence[Instance]) -> int:
    return max(sum(len(instance.z_scores) for instance in instances), 1)


def _group_deliveries(registry: Registry) -> dict[str, list[Delivery]]:
    """Return the first delivery to each recipient, by reference id."""
    groups = defaultdict[str, dict[bytes, Delivery]](dict)
    for delivery in registry.list_deliveries():
        groups[delivery.reference_id].setdefault(delivery.recipient.key, delivery)
    return {reference_id: list(group.values()) for reference_id, group in groups.items()}


def _load_reference(registry: Registry, delivery: Delivery, notices: list[str]) -> Reference | None:
    """Return the reference of `delivery`, or None with a notice, so that the other assets are still searched."""
    try:
        reference = registry.load_reference(delivery.reference_id)
    except DamagedDataError as error:
        notices.append(f"{delivery.asset_name} was not searched for. {error}")
        return None
    if reference is None:
        notices.append(
            f"{delivery.asset_name} was not searched for, because {registry.directory} lacks its geometry: restore the"
            " registry's backup, or deliver the same asset again."
        )
    return reference


def _iterate_instances(
    suspect: Cloud,
    registry: Registry,
    groups: Sequence[Sequence[Delivery]],
    descriptors: Sequence[Descriptor],
    notices: list[str],
    on_progress: ProgressCallback,
) -> Iterator[Instance]:
    index = SuspectIndex(suspect)
    for done_count, deliveries in enumerate(groups):
        on_progress(Status("running", "Searching for delivered assets", done=done_count, total=len(groups)))
        reference = _load_reference(registry, deliveries[0], notices)
        if reference is None:
            continue
        keys = [delivery.recipient.key for delivery in deliveries]
        for alignment in index.find_alignments(reference, descriptors):
            on_progress(Status("running", "Testing the recipients"))
            z_scores = compute_z_scores(compute_weights(reference, suspect, alignment), reference, keys)
            yield Instance(reference, alignment, deliveries, z_scores)


def score_key(suspect: Cloud, reference: Reference, key: bytes, sufficient_z_score: float) -> float:
    """Return the score of one key, or 0 if the reference is not found.

    If a sample of the Gaussians reaches `sufficient_z_score`, its score is returned, which is quicker.
    """

    def compute_score(alignment: Alignment) -> float:
        return float(compute_z_scores(compute_weights(reference, suspect, alignment), reference, [key])[0])

    alignment = SuspectIndex(suspect).align_sample(reference, ALL_DESCRIPTORS)
    if alignment is None:
        return 0
    z_score = compute_score(alignment)
    if z_score >= sufficient_z_score:
        return z_score
    return compute_score(pair_gaussians(reference, suspect, alignment.matrix, np.arange(len(reference.cloud))))


def _is_inherited(match: Match, matches: Sequence[Match], min_z_score: float) -> bool:
    """Return whether another match's asset already carried this fingerprint before it was delivered.

    Delivery refuses such an asset, unless the registry that holds the first fingerprint was merged in later.
    """
    reference = match.instance.reference
    key = match.delivery.recipient.key
    other_references = {other.instance.reference for other in matches if other.delivery.recipient.key != key}
    other_references.discard(reference)
    return any(score_key(other.cloud, reference, key, min_z_score) >= min_z_score for other in other_references)


def _select_matches(instances: Sequence[Instance], notices: list[str]) -> list[Match]:
    min_z_score = compute_min_z_score(MAX_FALSE_MATCH_PROBABILITY, _count_tests(instances))
    matches = [
        Match(delivery, float(z_score), instance)
        for instance in instances
        for delivery, z_score in zip(instance.deliveries, instance.z_scores, strict=True)
        if z_score >= min_z_score
    ]
    best_matches: dict[str, Match] = {}
    for match in sorted(matches, key=lambda match: -match.z_score):
        if _is_inherited(match, matches, min_z_score):
            notices.append("An earlier recipient is not named, since their copy was itself delivered to a later one.")
        else:
            best_matches.setdefault(normalize_name(match.delivery.recipient.name), match)
    return list(best_matches.values())


def trace_cloud(suspect: Cloud, registry: Registry, on_progress: ProgressCallback, *, thorough: bool = True) -> Trace:
    """Search `suspect` for every asset in `registry`. If `thorough`, a search that finds none is repeated slowly."""
    groups = list(_group_deliveries(registry).values())
    notices = list(registry.notices)
    instances: list[Instance] = []
    if len(suspect) >= _MIN_SUSPECT_SIZE:
        instances += _iterate_instances(suspect, registry, groups, QUICK_DESCRIPTORS, notices, on_progress)
        if thorough and not instances:
            instances += _iterate_instances(suspect, registry, groups, [NEIGHBORHOOD_DESCRIPTOR], notices, on_progress)
    logger.debug("Found %d instances of %d assets.", len(instances), len(groups))
    instances.sort(key=lambda instance: -np.count_nonzero(instance.alignment.is_confirmed))
    matches = _select_matches(instances, notices)
    return Trace(instances, matches, len(groups), list(dict.fromkeys(notices)))
