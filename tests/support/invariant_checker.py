"""Checks privacy and recovery invariants against observed network traffic, not the parties' own reports."""

import math
import sqlite3
import threading
from collections import Counter, defaultdict
from contextlib import closing

from wardstar.audit import verify_chain
from wardstar.serialization import wire
from wardstar_cli.hub.local import open_database
from wardstar_hub.store import audit
from wardstar_node.store import database

_PREFIX_BYTES = 4096


class InvariantChecker:
    def __init__(self, federation):
        self.violations = set()
        self.requests = defaultdict(dict)
        """The round requests, by analysis id and then by digest."""
        self.broadcast_releases = defaultdict(dict)
        """The broadcast releases, by analysis id and then by round."""
        self.answers = defaultdict(dict)
        """The cost and the first bytes of each answer, by (site, analysis id) and then by request digest."""
        self.resent_answer_count = 0
        self._federation = federation
        self._lock = threading.Lock()

    def check_invariant(self, condition, invariant, evidence):
        if not condition:
            self.violations.add((invariant, str(evidence)))

    def observe_round_message(self, analysis, message):
        request, argument = message.request, wire.decode(message.broadcast[0])
        with self._lock:
            self.requests[analysis][request.compute_digest()] = request
            if request.call == "gather":
                releases = {request.round - 1: argument} if request.round > 1 else {}
            else:
                releases = dict(enumerate(argument.get("releases", ()), 1))
            for round, release in releases.items():
                first = self.broadcast_releases[analysis].setdefault(round, release)
                self.check_invariant(first == release, "one release a round", (analysis, round))

    def observe_answer(self, site, analysis, digest, body):
        """Record an answer before the hub receives it. Its charge must already be on disk."""
        order, charged = self._query_ledger(
            site, "SELECT renyi_order, r.spent FROM ledger, requests r WHERE id = ?", analysis
        )
        with self._lock:
            request = self.requests[analysis][digest]
            answers = self.answers[site, analysis]
            prefix = body[:_PREFIX_BYTES]
            self.resent_answer_count += digest in answers
            cost = request.get_cost().compute_rdp(order) if request.get_cost() else 0
            _, first_prefix = answers.setdefault(digest, (cost, prefix))
            self.check_invariant(
                first_prefix[: len(prefix)] == prefix[: len(first_prefix)], "one answer a round", (site, analysis)
            )
            disclosed_cost = sum(cost for cost, _ in answers.values())
            self.check_invariant(
                charged >= disclosed_cost * (1 - 1e-9), "the ledger covers what left", (site, analysis)
            )

    def check_final_state(self, outcomes):
        """Check the audit logs and ledgers against the observed traffic. Call this after every analysis has ended."""
        hub_log = list(audit.read_entries(open_database(self._federation.directory / "hub")))
        verify_chain(hub_log)
        released = Counter((entry.subject, entry.details["round"]) for entry in hub_log if entry.action == "released")
        for outcome in outcomes:
            for round in range(1, outcome.rounds + 1):
                self.check_invariant(released[outcome.id, round] == 1, "one release a round", (outcome.id, round))
            if outcome.status == "completed" and isinstance(outcome.result, dict):
                for round, release in self.broadcast_releases[outcome.id].items():
                    is_same = outcome.result["totals"][round - 1] == release
                    self.check_invariant(is_same, "one release a round", (outcome.id, round))
        for site in {site for site, _ in self.answers}:
            log = list(self._federation.open_node(site).audit.iter_entries())
            verify_chain(log)
            sent = Counter(entry.subject for entry in log if entry.action == "sent")
            answers = {
                analysis: analysis_answers
                for (other, analysis), analysis_answers in self.answers.items()
                if other == site
            }
            disclosed_cost = sum(cost for analysis_answers in answers.values() for cost, _ in analysis_answers.values())
            (spent,) = self._query_ledger(site, "SELECT spent FROM ledger")
            self.check_invariant(
                spent >= disclosed_cost * (1 - 1e-9), "the ledger covers what left", (site, spent, disclosed_cost)
            )
            self.check_invariant(
                spent < disclosed_cost or math.isclose(spent, disclosed_cost),
                "one charge a round",
                (site, spent, disclosed_cost),
            )
            for analysis, analysis_answers in answers.items():
                self.check_invariant(
                    sent[analysis] == len(analysis_answers), "the audit log lists what left", (site, analysis)
                )

    def _query_ledger(self, site, query, *values):
        with closing(sqlite3.connect(self._federation.directory / site / database.DATABASE_FILE, timeout=30)) as ledger:
            return ledger.execute(query, values).fetchone()
