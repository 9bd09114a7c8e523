"""Audits a GGUF file of an architecture that has no built-in graph, as far as that needs no knowledge of it."""

from dataclasses import replace

from layerdiff.analysis.audit.pairing import pair_tensors
from layerdiff.analysis.audit.tokens import compare_tokenizers
from layerdiff.analysis.audit.weights import WeightAudit, compare_pairs
from layerdiff.finding import Report
from layerdiff.models.files import open_files
from layerdiff.models.model import Model
from layerdiff.report.text import counted, shortened
from layerdiff.weights.store import Store


def audit_copies(converted: Model) -> Report:
    """Compare the tokenizers, and the matrices that the file holds in the original's layout."""
    traced = converted.traced
    assert traced is not None
    source = traced.checkpoint
    store = Store({**traced.store.tensors, **traced.originals})
    original = Model(source.name, open_files(source.path), converted.graph, replace(traced, store=store))
    pairs = [pair for pair in pair_tensors(converted, original) if pair.name in traced.originals]
    weights = WeightAudit(converted, original, pairs)
    for pair, comparison in zip(pairs, compare_pairs(pairs), strict=True):
        weights.judge(pair, comparison)
    tokens = compare_tokenizers(converted, original)
    findings = [*weights.findings(), *tokens.findings]
    gap = (
        "The file's settings and its other tensors, by themselves: a fault in those shows only in a check of an "
        "engine, as if it were the engine's."
    )
    unfound = f"{shortened(traced.unfound, 3)}: not found in the file. The converter changed the values, or lost them."
    return Report(
        "diverges" if findings else "agrees",
        f"{counted(len(pairs), 'weight')}{'' if tokens.gaps else ' and tokenizer'} compared with {source.name}",
        findings,
        gaps=[*[unfound] * bool(traced.unfound), gap, *tokens.gaps],
        model=converted.name,
    )
