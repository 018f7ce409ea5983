"""Central and federated DP-CTGAN for tables of integer codes. Opacus does the clipping, noise and accounting.

The privacy unit is a row, and each row belongs to one client. A client accesses its rows in only two ways: once for
noisy counts of each column, and in Poisson samples for DP-SGD on the discriminator. Its row count is estimated from
the noisy counts.
"""

import copy
import math
import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from opacus.accountants import RDPAccountant
from opacus.accountants.utils import get_noise_multiplier
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from scipy.optimize import brentq
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

MAX_GRADIENT_NORM = 1.0
LOCAL_LEARNING_RATE = 0.05
COUNTS_EPSILON_FRACTION = 0.25
"""The fraction of ε that the counts would cost alone. Under composition with training, they add much less."""
RENYI_ORDERS = [*range(2, 33), 48, 64, 128, 256]
"""Integer orders only, because Opacus computes those quickly."""
MAX_KERNEL_COUNT = 20_000


@dataclass(frozen=True)
class Settings:
    """Hyperparameters. The network sizes and the Adam settings are SmartNoise's defaults."""

    epochs: float = 50
    """The expected number of times that each row is sampled."""
    sample_rate: float = 0.01
    participation: float = 1
    local_steps: int = 1
    embedding_size: int = 128
    hidden_width: int = 256
    batch_size: int = 500
    """The batch size of the generator's steps."""
    learning_rate: float = 2e-4

    @property
    def rounds(self):
        """The number of rounds that amounts to `epochs`."""
        return math.ceil(self.epochs / (self.sample_rate * self.participation * self.local_steps))


CENTRAL = Settings()
FEDERATED = Settings(sample_rate=0.25, participation=0.1, local_steps=2)


class Generator(nn.Module):
    """CTGAN's generator, which concatenates each hidden layer's output with its input.

    A condition is one value of one column.
    """

    def __init__(self, sizes, counts, settings):
        super().__init__()
        self.sizes, self.embedding_size = sizes, settings.embedding_size
        self.frequencies = torch.cat([column / column.sum() for column in counts.clamp(min=1e-3).split(sizes)])
        *input_widths, final_width = (
            settings.embedding_size + sum(sizes) + depth * settings.hidden_width for depth in range(3)
        )
        self.hidden = nn.ModuleList(
            nn.Sequential(nn.Linear(width, settings.hidden_width), nn.BatchNorm1d(settings.hidden_width), nn.ReLU())
            for width in input_widths
        )
        self.output = nn.Linear(final_width, sum(sizes))

    def forward(self, row_count):
        """Return each column's log-probabilities for `row_count` rows, and the sampled conditions."""
        condition_indices = torch.multinomial(self.frequencies, row_count, replacement=True)
        conditions = torch.zeros(row_count, sum(self.sizes)).scatter_(1, condition_indices[:, None], 1)
        values = torch.cat([torch.randn(row_count, self.embedding_size), conditions], 1)
        for layer in self.hidden:
            values = torch.cat([values, layer(values)], 1)
        return [logits.log_softmax(1) for logits in self.output(values).split(self.sizes, 1)], conditions

    def generate_fakes(self, row_count):
        """Return `row_count` fake discriminator inputs, and the cross-entropy loss against their conditions."""
        columns, conditions = self(row_count)
        fake = torch.cat([*(functional.gumbel_softmax(column, tau=0.2) for column in columns), conditions], 1)
        return fake, -(torch.cat(columns, 1) * conditions).sum(1).mean()

    @torch.no_grad()
    def sample(self, row_count):
        """Return `row_count` synthetic rows of integer codes."""
        batches = (self.eval()(len(indices))[0] for indices in torch.arange(row_count).split(5000))
        return np.vstack([torch.cat([torch.multinomial(column.exp(), 1) for column in batch], 1) for batch in batches])


class Client:
    """One client's rows and privacy accountant. Its noise is calibrated for `step_count` steps in total."""

    def __init__(self, codes, sizes, step_count, sample_rate, epsilon, delta):
        self._cells = torch.as_tensor(np.asarray(codes) + np.cumsum([0, *sizes[:-1]]))
        self._width, self._sample_rate = sum(sizes), sample_rate
        counts_noise, self._noise = _calibrate_noise(step_count, sample_rate, epsilon, delta)
        self.accountant = RDPAccountant()
        self.accountant.step(noise_multiplier=counts_noise, sample_rate=1)
        exact_counts = torch.bincount(self._cells.ravel(), minlength=self._width)
        self.counts = exact_counts + torch.randn(self._width) * counts_noise * math.sqrt(len(sizes))
        totals = [column.sum().item() for column in self.counts.split(sizes)]
        self.size = max(float(np.average(totals, weights=np.reciprocal(sizes, dtype=float))), 1)

    def train(self, discriminator, generator, step_count):
        """Run `step_count` DP-SGD steps on `discriminator`."""
        batch_size = math.ceil(self.size * self._sample_rate)
        optimizer = DPOptimizerFastGradientClipping(
            torch.optim.SGD(discriminator.parameters(), LOCAL_LEARNING_RATE / batch_size),
            noise_multiplier=self._noise,
            max_grad_norm=MAX_GRADIENT_NORM,
            expected_batch_size=batch_size,
            loss_reduction="sum",
        )
        optimizer.attach_step_hook(self.accountant.get_optimizer_hook_fn(self._sample_rate))
        loss = DPLossFastGradientClipping(discriminator, optimizer, nn.BCEWithLogitsLoss(reduction="sum"), "sum")
        for _ in range(step_count):
            # The fake row count must not depend on the real row count, or one row would affect two gradients.
            with torch.no_grad():
                real, fake = self._sample_real_inputs(), generator.generate_fakes(batch_size)[0]
            labels = torch.cat([torch.ones(len(real)), torch.zeros(batch_size)])
            loss(discriminator(torch.cat([real, fake])).squeeze(1), labels).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)

    def _sample_real_inputs(self):
        """Return a Poisson sample of rows as discriminator inputs, each conditioned on one of its own values.

        CTGAN samples rows by condition, which would give rows with rare values a higher sampling rate.
        """
        cells = self._cells[torch.rand(len(self._cells)) < self._sample_rate]
        conditions = cells.gather(1, torch.randint(cells.shape[1], (len(cells), 1))) + self._width
        return torch.zeros(len(cells), 2 * self._width).scatter_(1, torch.cat([cells, conditions], 1), 1)


def train_gan(tables, sizes, epsilon, delta, settings, seed):
    """Train on one table per client. Return the generator, and the clients that participated.

    The server uses the clients' mean update as a gradient for Adam, and then trains the generator for one step.
    With one client and one local step, this is central DP-CTGAN.
    """
    torch.manual_seed(seed)
    schedule = _sample_schedule(len(tables), settings, np.random.default_rng(seed))
    clients = {
        index: Client(
            tables[index], sizes, int(round_count) * settings.local_steps, settings.sample_rate, epsilon, delta
        )
        for index, round_count in enumerate(schedule.sum(0))
        if round_count
    }
    generator = Generator(sizes, sum(client.counts for client in clients.values()), settings)
    discriminator = _build_discriminator(2 * sum(sizes), settings.hidden_width)
    local_discriminator = GradSampleModuleFastGradientClipping(
        copy.deepcopy(discriminator), loss_reduction="sum", max_grad_norm=MAX_GRADIENT_NORM
    )
    discriminator.requires_grad_(False)
    generator_optimizer = _build_adam(generator, settings, weight_decay=1e-6)
    # No weight decay: it would dominate the clients' updates, which are far smaller than gradients.
    discriminator_optimizer = _build_adam(discriminator, settings, weight_decay=0)

    for is_selected in schedule:
        generator.eval()
        _aggregate_client_updates(
            discriminator,
            local_discriminator,
            generator,
            [clients[index] for index in np.flatnonzero(is_selected)],
            settings,
        )
        discriminator_optimizer.step()
        fake, condition_loss = generator.train().generate_fakes(settings.batch_size)
        generator_optimizer.zero_grad()
        (condition_loss - functional.logsigmoid(discriminator(fake)).mean()).backward()
        generator_optimizer.step()
    return generator, list(clients.values())


def compute_kernel_nll(synthetic, held_out):
    """Return the NLL of `held_out` under a Gaussian kernel density estimate of `synthetic`, with bandwidth 1.

    It is based on a density, so it is not comparable with a discrete model's NLL.
    """
    centres, points = (
        torch.tensor(np.asarray(rows), dtype=torch.float32) for rows in (synthetic[:MAX_KERNEL_COUNT], held_out)
    )
    densities = torch.cat([(-torch.cdist(batch, centres).square() / 2).logsumexp(1) for batch in points.split(500)])
    return math.log(len(centres)) + points.shape[1] * math.log(2 * math.pi) / 2 - densities.mean().item()


def _aggregate_client_updates(discriminator, local_discriminator, generator, clients, settings):
    """Train `clients` locally, and set the discriminator's gradient to their negated, size-weighted mean update."""
    initial, total_size = parameters_to_vector(discriminator.parameters()), sum(client.size for client in clients)
    mean = torch.zeros_like(initial)
    for client in clients:
        nn.utils.vector_to_parameters(initial.clone(), local_discriminator.parameters())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")  # Opacus needs no gradient for the inputs.
            client.train(local_discriminator, generator, settings.local_steps)
        mean += (initial - parameters_to_vector(local_discriminator.parameters()).detach()) * (client.size / total_size)
    parameters = list(discriminator.parameters())
    gradients = mean.split([parameter.numel() for parameter in parameters])
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.view_as(parameter)


def _build_discriminator(input_width, width):
    hidden = (
        (nn.Linear(layer_input_width, width), nn.LeakyReLU(0.2), nn.Dropout(0.5))
        for layer_input_width in (input_width, width)
    )
    return nn.Sequential(*(module for layer in hidden for module in layer), nn.Linear(width, 1))


def _build_adam(network, settings, weight_decay):
    return torch.optim.Adam(network.parameters(), settings.learning_rate, (0.5, 0.9), weight_decay=weight_decay)


def _sample_schedule(client_count, settings, rng):
    """Return a boolean matrix of rounds by clients, which says who participates.

    It is sampled in advance, so that each client can calibrate its noise to its own step count.
    """
    schedule = np.zeros((settings.rounds, client_count), bool)
    for is_selected in schedule:
        while not is_selected.any():
            is_selected[:] = rng.random(client_count) < settings.participation
    return schedule


@cache
def _calibrate_noise(step_count, sample_rate, epsilon, delta):
    """Return the noise multipliers for the counts and for the DP-SGD steps."""
    counts_noise = _calibrate_counts_noise(epsilon, delta)

    def compute_excess_epsilon(noise):
        accountant = RDPAccountant()
        accountant.history = [(counts_noise, 1, 1), (noise, sample_rate, step_count)]
        return accountant.get_epsilon(delta, alphas=RENYI_ORDERS) - epsilon

    tolerance = 1e-3
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order")  # Raised at the endpoints of the search interval.
        return counts_noise, brentq(compute_excess_epsilon, 0.2, 1000, xtol=tolerance) + 2 * tolerance


@cache
def _calibrate_counts_noise(epsilon, delta):
    return get_noise_multiplier(
        target_epsilon=COUNTS_EPSILON_FRACTION * epsilon,
        target_delta=delta,
        sample_rate=1,
        steps=1,
        alphas=RENYI_ORDERS,
    )
