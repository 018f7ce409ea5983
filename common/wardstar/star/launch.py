"""Submission of a script to the hub when a logged-in user runs `python script.py`."""

import os
import sys
from pathlib import Path
from typing import Any

from wardstar.client.hub_client import Client
from wardstar.client.progress import follow_analysis
from wardstar.errors import AnalysisFailedError, WardstarError
from wardstar.spec.loading import read_analysis
from wardstar.star.results import save_output, split_outputs
from wardstar.star.settings import ScriptSettings
from wardstar.terminal import escape_unprintable


def launch_script(path: Path, settings: ScriptSettings) -> Any:
    """Run the script at `path` on the hub, print or save its outputs, and return its result.

    A WardstarError exits the process with a message and no traceback, since a rejection is not a bug in the script.
    """
    try:
        return _submit_and_wait(path, settings)
    except WardstarError as error:
        sys.exit(f"Error: {escape_unprintable(error)}")
    except KeyboardInterrupt:
        sys.exit(130)


def _submit_and_wait(path: Path, settings: ScriptSettings) -> Any:
    sites = os.environ.get("WARDSTAR_SITES")
    analysis = read_analysis(
        path,
        script=True,
        dataset=os.environ.get("WARDSTAR_DATASET"),
        sites=sites.split(",") if sites else None,
    )
    with Client() as client:
        analysis_id = client.submit(analysis).id
        outcome = follow_analysis(client, analysis_id)
        if outcome.status != "completed":
            raise AnalysisFailedError(outcome.error or f"the analysis was {outcome.status}")
        for warning in outcome.warnings:
            print(f"Warning: {escape_unprintable(warning)}", file=sys.stderr)
        outputs, _ = split_outputs(outcome.result, settings)
        for output, name in zip(outputs, outcome.files, strict=False):
            if output.filename or output.output_type != "str":
                save_output(Path(output.filename or name), client.file(analysis_id, name))
            else:
                print(f"Final {output.label}: {client.file(analysis_id, name).decode()}")
    return outcome.result
