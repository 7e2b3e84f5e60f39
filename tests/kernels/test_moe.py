"""moe_dispatch and moe_combine, against loops in Python."""

import numpy as np
import pytest

import shmem
from shmem import kernels

PER_PE = 3


def make_batch(member, n_pes, seed=0, count=None, width=5, top_k=3):
    """Return a member's tokens, experts and weights. Counts differ, and member 1 has none."""
    random = np.random.default_rng([member, seed])
    if count is None:
        count = 0 if member == 1 and n_pes > 2 else 7 + member
    tokens = random.normal(size=(count, width)).astype(np.float32)
    experts = random.integers(n_pes * PER_PE, size=(count, top_k))
    return tokens, experts, random.random((count, top_k), np.float32)


def check_received_rows(routed, member, batches):
    blocks = [
        [tokens[t] for tokens, experts, _ in batches for t, _ in np.argwhere(experts == expert)]
        for expert in range(member * PER_PE, (member + 1) * PER_PE)
    ]
    assert routed.counts.tolist() == list(map(len, blocks))
    rows = [row.tolist() for block in blocks for row in block]
    assert routed.tokens[: len(rows)].tolist() == rows
    return len(rows)


def run_experts(results, received, counts, member):
    """Apply the experts: expert e multiplies by e + 1."""
    factors = np.repeat(1 + member * PER_PE + np.arange(PER_PE), counts).astype(results.dtype)
    results[: len(factors)] = received[: len(factors)] * factors[:, None]


def compute_expected(tokens, experts, weights):
    total = np.zeros(tokens.shape, np.float32)
    for k in range(experts.shape[1]):
        result = tokens * (1 + experts[:, k, None]).astype(tokens.dtype)
        total += weights[:, k, None] * result.astype(np.float32)
    return total.astype(tokens.dtype)


def check_round_trip(team=None, **options):
    rank, n_pes = (team or shmem).my_pe(), (team or shmem).n_pes()
    batches = [make_batch(member, n_pes, **options) for member in range(n_pes)]
    tokens, experts, weights = batches[rank]
    routed = kernels.moe_dispatch(tokens, experts, PER_PE, team=team)
    assert check_received_rows(routed, rank, batches) == len(routed.tokens)
    results = np.empty_like(routed.tokens)
    run_experts(results, routed.tokens, routed.counts, rank)
    assert np.array_equal(
        kernels.moe_combine(results, weights, routed), compute_expected(*batches[rank])
    )


@pytest.mark.pes(1, 2, 3, 5)
def test_moe_round_trip_any_batch_shape_matches_reference():
    for options in [{}, {"top_k": 1}, {"top_k": 8}, {"count": 0}, {"count": 150, "width": 300}]:
        check_round_trip(**options)


@pytest.mark.pes(3)
def test_moe_round_trip_on_team_matches_reference():
    if shmem.my_pe() != 1:
        check_round_trip(shmem.Team.from_pes([2, 0]))


@pytest.mark.pes(1)
def test_moe_combine_half_dtype_accumulates_in_float32():
    routed = kernels.moe_dispatch(np.ones((1, 1), np.float32), np.array([[0, 1, 2]]), PER_PE)
    results, weights = np.array([[1024], [1], [2]], np.float16), np.array([[2, 1, 0.5]], np.float32)
    assert kernels.moe_combine(results, weights, routed).item() == 2050


@pytest.mark.pes(2)
@pytest.mark.parametrize("mode", ["graph", "stream"])
def test_moe_deferred_routing_changed_between_runs_takes_effect(mode):
    rank, n_pes = shmem.my_pe(), shmem.n_pes()
    tokens, experts, weights = make_batch(rank, n_pes, count=9)
    received, results = np.zeros((2, n_pes * experts.size, tokens.shape[1]), np.float32)
    out = np.zeros_like(tokens)

    def run_layer(stream=None):
        routed = kernels.moe_dispatch(tokens, experts, PER_PE, received, stream=stream)
        shmem.host_call(run_experts, results, received, routed.counts, rank, stream=stream)
        kernels.moe_combine(results, weights, routed, out, stream=stream)
        return routed

    if mode == "graph":
        with shmem.capture() as graph:
            routed = run_layer()
        with pytest.raises(ValueError, match="has not run"):
            kernels.moe_combine(results, weights, routed)
    for seed in range(4):
        batches = [make_batch(member, n_pes, seed, count=9) for member in range(n_pes)]
        if seed == 2:  # everything goes to one expert
            for _, choices, _ in batches:
                choices[...] = 4
        tokens[...], experts[...], weights[...] = batches[rank]
        received[...] = -7
        if mode == "graph":
            graph.replay()
        else:
            with shmem.Stream() as stream:
                routed = run_layer(stream)
        assert (received[check_received_rows(routed, rank, batches) :] == -7).all()
        assert np.array_equal(out, compute_expected(*batches[rank]))


@pytest.mark.pes(2)
def test_moe_graph_one_temporary_for_all_operands_matches_reference():
    tokens, experts, weights = make_batch(shmem.my_pe(), 2, count=9)
    out = np.zeros_like(tokens)
    with shmem.capture() as graph:
        buffer = graph.temporary((2 * experts.size, tokens.shape[1]), "float32")
        shmem.copy(buffer[:9], tokens)
        routed = kernels.moe_dispatch(buffer[:9], experts, PER_PE, buffer)
        shmem.copy(out, kernels.moe_combine(routed.tokens, weights, routed, buffer[:9]))
    graph.replay()
    assert np.array_equal(out, compute_expected(tokens, 0 * experts, weights))


@pytest.mark.pes(2)
def test_moe_dispatch_invalid_routing_on_one_pe_raises_on_all_and_recovers():
    rank = shmem.my_pe()
    tokens, experts, _ = make_batch(rank, 2)
    out = np.full((5 if rank else 100, tokens.shape[1]), -7, np.float32)
    with pytest.raises(ValueError, match="member 1 is sent 45 rows, but its out has 5"):
        kernels.moe_dispatch(tokens, np.full_like(experts, 3), PER_PE, out)
    for invalid_expert in (-1, 6, 2**40):
        experts[4, 1] = invalid_expert if rank else 0
        with pytest.raises(ValueError, match=f"token 4 of member 1 names expert {invalid_expert},"):
            kernels.moe_dispatch(tokens, experts, PER_PE, out)
    assert (out == -7).all()
    check_round_trip()


@pytest.mark.pes(2)
def test_moe_invalid_arguments_raise():
    tokens, experts, weights = make_batch(shmem.my_pe(), 2)
    routed = kernels.moe_dispatch(tokens, experts, PER_PE)
    dispatch, combine = kernels.moe_dispatch, kernels.moe_combine
    cases = [
        (TypeError, "integers", lambda: dispatch(tokens, weights, PER_PE)),
        (TypeError, "numbers", lambda: dispatch(tokens.astype("U1"), experts, PER_PE)),
        (ValueError, "two dimensions", lambda: dispatch(tokens, experts[:, 0], PER_PE)),
        (ValueError, "rows", lambda: dispatch(tokens[1:], experts, PER_PE)),
        (ValueError, "experts_per_pe", lambda: dispatch(tokens, experts, 0)),
        (ValueError, "experts_per_pe", lambda: dispatch(tokens, experts, 2**40)),
        (ValueError, "shape", lambda: dispatch(tokens, experts, PER_PE, tokens[:, 1:])),
        (ValueError, "is required", lambda: dispatch(tokens, experts, 3, stream=shmem.Stream())),
        (TypeError, "of moe_dispatch", lambda: combine(routed.tokens, weights, experts)),
        (TypeError, "weights must be float", lambda: combine(routed.tokens, experts, routed)),
        (ValueError, "weights has shape", lambda: combine(routed.tokens, weights[1:], routed)),
        (ValueError, "fewer rows", lambda: combine(routed.tokens[1:], weights, routed)),
    ]
    for error, message, call in cases:
        with pytest.raises(error, match=message):
            call()
    check_round_trip()


@pytest.mark.pes(2)
def test_moe_dispatch_different_token_widths_raises_mismatch_error():
    tokens, experts, _ = make_batch(shmem.my_pe(), 2, width=4 + shmem.my_pe())
    with pytest.raises(shmem.MismatchError):
        kernels.moe_dispatch(tokens, experts, PER_PE)
