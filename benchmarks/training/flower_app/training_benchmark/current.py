"""The client and server apps for a SuperLink and its SuperNodes."""

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from training_benchmark import task

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    """Train for one epoch from the weights in `message`."""
    global_state = message.content["arrays"].to_torch_state_dict()
    state, row_count = task.train_epoch(global_state, context.run_config["directory"], context.node_config["site"])
    content = RecordDict({"arrays": ArrayRecord(state), "metrics": MetricRecord({"num-examples": row_count})})
    return Message(content, reply_to=message)


@server.main()
def main(grid, context):
    directory = context.run_config["directory"]
    settings = task.read_settings(directory)
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=settings["sites"], min_available_nodes=settings["sites"])
    strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(task.make_initial_state()),
        num_rounds=settings["rounds"],
        evaluate_fn=lambda round_number, arrays: task.save_if_last_round(
            directory, round_number, arrays.to_numpy_ndarrays()
        ),
    )
