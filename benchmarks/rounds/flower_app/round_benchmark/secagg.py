"""The client and server apps for SecAgg+, which run on a SuperLink and its SuperNodes."""

from pathlib import Path

from flwr.client import ClientApp
from flwr.client.mod import secaggplus_mod
from flwr.server import LegacyContext, ServerApp
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from round_benchmark.averaging import ShiftClient, TimedFedAvg

client = ClientApp(lambda context: ShiftClient(int(context.node_config["site"])).to_client(), mods=[secaggplus_mod])
server = ServerApp()


@server.main()
def main(grid, context):
    strategy = TimedFedAvg(Path(context.run_config["directory"]))
    fit_workflow = SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=3, max_weight=1.0)
    DefaultWorkflow(fit_workflow=fit_workflow)(grid, LegacyContext(context, strategy.config, strategy))
