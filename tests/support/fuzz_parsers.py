"""Coverage-guided fuzzing of the parsers, seeded from `serialization_samples`.

    python tests/support/fuzz_parsers.py wire|documents CORPUS_DIRECTORY -max_total_time=120

An input is a finding if it raises anything but InvalidInputError, crashes the process, exceeds the time or memory
limit, or is accepted as a value that cannot be serialized again.
"""

import json
import random
import sys
import tracemalloc
import warnings
from contextlib import suppress
from pathlib import Path

import atheris
import msgspec
import serialization_samples as samples
import yaml
from msgspec import msgpack

with atheris.instrument_imports(include=["wardstar"]):
    from wardstar.api import node_messages
    from wardstar.document import parse_json, parse_yaml, validate_document
    from wardstar.engine.messages import Participant, RoundMessage, RoundRequest, SitePolicy
    from wardstar.engine.validation import ValidatedAnalysis
    from wardstar.errors import InvalidInputError, RefusalCode
    from wardstar.privacy.keys import Identity
    from wardstar.serialization import wire
    from wardstar.spec.analysis import Analysis, Study

    wire.decode(wire.dumps(samples.PANDAS_SCALARS))

FUZZER_FLAGS = ["-timeout=10", "-rss_limit_mb=1500", "-max_len=8192"]
BASE_MEMORY_BYTES = 8 << 20
MEMORY_PER_INPUT_BYTE = 1000
EDGE_CASES = [
    *(None, True, 0, -1, 1, 2**31, 2**62, -(2**63), 1e-320, 1e308, float("nan"), [], {}, [0], [2**30, 0]),
    *("", "0", "é", "ß" * 150, "<U500000000", "|S999999999", ">M8[999999999Y]"),
]


def iter_positions(tree):
    """Yield every (container, key) pair in `tree`, recursively."""
    if isinstance(tree, list | dict):
        for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from iter_positions(tree[key])


def mutate_tree(tree, donor, rng):
    """Replace or delete one value and keep the syntax valid, which byte-level mutation rarely does."""
    root = [tree]
    container, key = rng.choice(list(iter_positions(root)))
    if rng.random() < 0.1 and container is not root:
        del container[key]
    else:
        source, source_key = rng.choice(list(iter_positions([donor] if rng.random() < 0.7 else EDGE_CASES)))
        container[key] = source[source_key]
    return root[0]


class WireTarget:
    @staticmethod
    def build_seeds():
        public_key = Identity(bytes(32)).sign_exchange_key("berlin", b"analysis", bytes(32))
        request = RoundRequest(bytes(32), 1, 0, "sum", "moments/1", bytes(32), (public_key,), 0.5, 1.0, None)
        statuses = {
            "a": node_messages.SiteStatus(
                "ready", participant=Participant(public_key, SitePolicy(), frozenset({"lyon"}), 3)
            ),
            "b": node_messages.SiteStatus("refused", RefusalCode.REJECTED, "ref"),
        }
        report = node_messages.NodeReport(
            node_messages.SiteProfile({"heart": "fhir"}, SitePolicy(), False), statuses, b"mark"
        )
        assignments = [node_messages.Assignment("a", "researcher", "{}")]
        values = *samples.PLAIN.values(), *samples.ARRAYS.values(), *samples.PANDAS.values(), *samples.PANDAS_SCALARS
        columns = (column for _, column in samples.PANDAS["frame"].items())
        return [
            *map(wire.dumps, (*values, *columns)),
            b"".join(RoundMessage(request, wire.encode("age")).frames),
            *map(
                node_messages.encode_message,
                (
                    report,
                    node_messages.Assignments("v", assignments, assignments),
                    node_messages.TokenRegistration("0" * 64),
                ),
            ),
        ]

    @staticmethod
    def mutate_input(content, donor, rng):
        def split_message(message):
            end = 4 + int.from_bytes(message[:4], "little")
            return msgpack.decode(message[4:end]), message[end + -end % 8 :]

        (tree, buffers), (donor_tree, donor_buffers) = split_message(content), split_message(donor)
        header = msgpack.encode(mutate_tree(tree, donor_tree, rng))
        return len(header).to_bytes(4, "little") + header + bytes(-(4 + len(header)) % 8) + buffers + donor_buffers[:64]

    @staticmethod
    def parse_input(content):
        for message_type in (node_messages.Assignments, node_messages.NodeReport, node_messages.TokenRegistration):
            with suppress(InvalidInputError):
                node_messages.encode_message(node_messages.decode_message(content, message_type))
        with suppress(InvalidInputError):
            message = RoundMessage.from_bytes(content)
            message.request.compute_digest()
            wire.decode(message.broadcast[0])
        with suppress(InvalidInputError):
            wire.encode(wire.decode(content))


class DocumentTarget:
    @staticmethod
    def build_seeds():
        serializers = json.dumps, yaml.safe_dump, lambda document: yaml.safe_dump(document, default_flow_style=True)
        return [
            serialize(document).encode() for document in (*samples.ANALYSES, samples.STUDY) for serialize in serializers
        ]

    @staticmethod
    def mutate_input(content, donor, rng):
        return json.dumps(mutate_tree(parse_yaml(content), parse_yaml(donor), rng)).encode()

    @staticmethod
    def parse_input(content):
        for parse in (parse_json, parse_yaml):
            for model in (Analysis, Study):
                try:
                    specification = validate_document(model, parse(content))
                    _ = (
                        ValidatedAnalysis.validate_analysis(specification).max_cost
                        if model is Analysis
                        else specification.expiry_timestamp
                    )
                except InvalidInputError as error:
                    str(error).encode()
                else:
                    # The hub stores this JSON, and nodes parse it again.
                    validate_document(model, parse_json(specification.model_dump_json().encode()))


def main(name, corpus, *flags):
    target = {"wire": WireTarget, "documents": DocumentTarget}[name]
    seeds = target.build_seeds()
    Path(corpus).mkdir(exist_ok=True)
    for number, seed in enumerate(seeds):
        (Path(corpus) / f"seed-{number}").write_bytes(seed)
        # Trigger lazy imports now, so that their memory is not attributed to an input.
        target.parse_input(seed)

    def mutate_input(content, max_size, seed):
        rng = random.Random(seed)
        if rng.random() < 0.5:
            with suppress(ValueError, TypeError, OverflowError, RecursionError, msgspec.MsgspecError):
                return target.mutate_input(content, rng.choice(seeds), rng)[:max_size]
        return atheris.Mutate(content, max_size)

    def check_input(content):
        tracemalloc.reset_peak()
        baseline_bytes, _ = tracemalloc.get_traced_memory()
        target.parse_input(content)
        allocated_bytes = tracemalloc.get_traced_memory()[1] - baseline_bytes
        assert allocated_bytes < BASE_MEMORY_BYTES + MEMORY_PER_INPUT_BYTE * len(content), (
            f"{len(content)} bytes took {allocated_bytes}"
        )

    warnings.simplefilter("ignore")
    tracemalloc.start()
    atheris.Setup(
        [name, corpus, *FUZZER_FLAGS, f"-artifact_prefix={corpus}/", *flags], check_input, custom_mutator=mutate_input
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
