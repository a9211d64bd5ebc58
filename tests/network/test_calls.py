"""Single steps, every step's state, dropout's rates and masks, and repeated outputs."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import assert_close, build, case, cast, random_like, score
from checks import MANY_STEPS, custom_calls, lowered

import jaxrnn

KEY = jax.random.key(0)
MASK = np.array([[0, 1, 0, 1, 0], [1, 1, 0, 0, 1], [0, 0, 0, 0, 0]], bool)
RESETS = np.eye(3, 5, 3, bool)


@pytest.fixture(params=["reference", "cpu", "cuda"])
def implementation(request):
    if request.param == "cuda":
        request.getfixturevalue("emulator")
    with jax.default_matmul_precision("highest"):
        yield request.param


def check(ours, loops, args):
    """Values and gradients."""
    cotangents = random_like(jax.eval_shape(ours, *args))

    def with_gradients(args):
        outputs, pull_back = jax.vjp(ours, *args)
        return outputs, pull_back(cotangents)

    want = oracle.with_gradients(loops, *cast((args, cotangents), "float64"))
    assert_close(jax.jit(with_gradients)(args), want)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_steps_in_a_scan_are_the_sequence(cell):
    def ours(weights, x, state):
        def step(state, now):
            return build(cell, weights).step(now[0], state, resets=now[1])[::-1]

        state, y = jax.lax.scan(step, state, (x.swapaxes(0, 1), RESETS.T))
        return y.swapaxes(0, 1), state

    check(ours, lambda *args: oracle.run(cell, *args, resets=RESETS), case(cell, layers=2).args)


def test_a_step_of_one_row_has_no_batch_axis():
    c = case("gru", batch=1, steps=1)
    y, h = oracle.run("gru", *cast(c.args, "float64"))
    assert_close(c.rnn.step(c.x[0, 0], c.state[:, 0]), (y[0, 0], h[:, 0]))


@pytest.mark.parametrize(
    "rnn, x, message",
    [
        (case("gru", directions=2).rnn, (3, 4), "is bidirectional"),
        (build("gru", case("gru").weights, reverse=True), (3, 4), "reverse=True"),
        (case("gru").rnn, (3, 5, 4), r"x must have shape \[B, I\] or \[I\]"),
    ],
)
def test_what_a_step_refuses(rnn, x, message):
    with pytest.raises(ValueError, match=message):
        rnn.step(np.zeros(x, "float32"))


def test_all_states_are_those_of_the_steps_read_so_far(implementation):
    def loops(weights, x, state):
        def after(t):
            onward = oracle.run("lstm", weights, x, state, MASK & (np.arange(5) <= t))[1]
            back = oracle.run("lstm", weights, x, state, MASK & (np.arange(5) >= t))[1]
            return [oracle.np.stack([a[0], b[1]]) for a, b in zip(onward, back, strict=True)]

        return tuple(oracle.np.stack(part, 1) for part in zip(*map(after, range(5)), strict=True))

    def ours(weights, x, state):
        options = {"mask": MASK, "all_states": True, "implementation": implementation}
        return build("lstm", weights)(x, state, **options)[1]

    check(ours, loops, case("lstm", directions=2).args)


@pytest.mark.parametrize("x, want", [((0, 5, 4), (5, 0)), ((3, 0, 4), (0, 3)), ((5, 4), (5,))])
def test_the_shape_of_all_states(x, want):
    rnn = case("gru", layers=2).rnn
    _, h = rnn(np.zeros(x, "float32"), all_states=True, dropout=0.5, key=KEY)
    assert h.shape == (2, *want, 7)


@pytest.mark.parametrize("repeat", [True, "after_first"])
def test_a_skipped_step_repeats_the_last_output_in_each_direction(implementation, repeat):
    def loops(weights, x, state):
        y, _ = oracle.run("lstm", weights, x, state, MASK)
        real = MASK[:, None] * np.arange(1, 6)  # [B, 1, T]
        last = np.where(np.tri(5, dtype=bool), real, 0).max(-1)
        following = np.where(np.tri(5, dtype=bool).T & (real > 0), real, 6).min(-1)
        given = oracle.np.concatenate([state[0][0], state[0][1]], -1)[:, None] * (repeat is True)
        padded, rows = oracle.np.concatenate([given, y, given], 1), [[0], [1], [2]]
        return oracle.np.concatenate([padded[rows, last, :7], padded[rows, following, 7:]], -1)

    def ours(weights, x, state):
        rnn = build("lstm", weights, repeat_on_skip=repeat)
        return rnn(x, state, mask=MASK, implementation=implementation)[0]

    check(ours, loops, case("lstm", directions=2).args)


@pytest.mark.parametrize(
    ("cell", "sizes"), [("gru", {"layers": 2}), ("lstm", {"proj": 3})], ids=["stack", "variant"]
)
def test_chunks_repeat_what_one_long_call_repeats(cell, sizes):
    c = case(cell, **sizes)
    rnn, state, pieces = dataclasses.replace(c.rnn, repeat_on_skip=True), c.state, []
    for chunk in (slice(0, 2), slice(2, 4), slice(4, 5)):
        y, state = rnn(c.x[:, chunk], state, mask=MASK[:, chunk], resets=RESETS[:, chunk])
        pieces.append(y)
    assert_close((np.concatenate(pieces, 1), state), rnn(c.x, c.state, mask=MASK, resets=RESETS))


@pytest.mark.parametrize(("value", "error"), [("always", ValueError), (1, TypeError)])
def test_a_wrong_repeat_on_skip(value, error):
    with pytest.raises(error, match="repeat_on_skip must be True, False or 'after_first'"):
        build("gru", case("gru").weights, repeat_on_skip=value)


@pytest.mark.parametrize(
    "implementation, cell, options",
    [
        ("reference", "lstm", {}),
        ("reference", "gru", {"gate_clip": 1.0}),
        ("cpu", "lstm", {}),
        ("cpu", "gru", {}),
        ("cuda", "lstm", {}),
    ],
    indirect=["implementation"],
)
def test_gates_that_the_caller_has_computed(implementation, cell, options):
    def ours(weights, x, state):
        rnn = build(cell, weights, **options)
        gates = jnp.concatenate([x @ w.w_ih for w in rnn.layers[0]], axis=-1)
        bare = [dataclasses.replace(w, w_ih=None) for w in rnn.layers[0]]
        rnn = dataclasses.replace(rnn, layers=[bare, *rnn.layers[1:]])
        gates = jnp.where(MASK[..., None], gates, jnp.nan)
        return rnn(gates, state, mask=MASK, implementation=implementation)

    def loops(*args):
        return oracle.run(cell, *args, MASK, **options)

    c = case(cell, layers=2, directions=2)
    check(ours, loops, c.args)
    if implementation == "cpu":
        check(
            lambda *a: jax.grad(lambda a: score(ours(*a)))(a),
            lambda *a: oracle.gradient(lambda *a: score(loops(*a), oracle.np), *a),
            c.args,
        )


@pytest.mark.parametrize("layer, direction", [(0, 0), (0, 1), (1, 0)])
def test_only_a_whole_first_layer_may_lack_w_ih(layer, direction):
    c = case("gru", layers=2, directions=2)
    layers = list(map(list, c.rnn.layers))
    layers[layer][direction] = dataclasses.replace(layers[layer][direction], w_ih=None)
    with pytest.raises(TypeError, match=rf"layers\[{layer}\]\[{direction}\].w_ih"):
        jaxrnn.GRU(layers)(c.x)


def recurrent_gains(layers, directions, batch, hidden, rate):
    """Read off a network that adds its masked state, all ones, to nothing."""
    eye = np.eye(hidden, dtype="float32")
    later = np.zeros((directions * hidden, hidden), "float32")
    probe = jaxrnn.SimpleRNN(
        [[jaxrnn.Weights(later, eye)] * directions] * layers, activation="relu"
    )
    x = np.zeros((batch, 1, directions * hidden), "float32")
    ones = np.ones((layers * directions, batch, hidden), "float32")
    return np.asarray(probe(x, ones, recurrent_dropout=rate, key=KEY)[1])


def test_recurrent_dropout_has_its_own_mask_for_each_row_and_pass():
    gains = recurrent_gains(2, 2, 16, 64, 0.25)
    assert_close(np.unique(gains), np.array([0, 4 / 3]))
    assert (gains == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert len(np.unique(gains.reshape(-1, 64), axis=0)) == 4 * 16


@pytest.mark.parametrize("name, options", [(None, {}), ("cpu", {}), (None, {"reset_after": False})])
def test_recurrent_dropout_masks_only_what_enters_w_hh(name, options):
    gains = recurrent_gains(2, 1, 3, 7, 0.5)

    def loops(weights, x, state):
        def row(b):
            masked = {f"weight_hh_l{n}": weights[f"weight_hh_l{n}"] * gains[n, b] for n in (0, 1)}
            given = x[b : b + 1], state[:, b : b + 1], MASK[b : b + 1]
            return oracle.run("gru", weights | masked, *given, **options)

        y, h = zip(*map(row, range(3)), strict=True)
        return oracle.np.concatenate(y), oracle.np.concatenate(h, 1)

    def ours(weights, x, state):
        rnn = build("gru", weights, **options)
        return rnn(x, state, mask=MASK, recurrent_dropout=0.5, key=KEY, implementation=name)

    check(ours, loops, case("gru", layers=2).args)


@pytest.mark.parametrize("options", [{}, {"peepholes": True, "proj": 3}])
def test_recurrent_dropout_and_variants_run_on_the_general_kernel(options):
    c = case("lstm", steps=MANY_STEPS, **options)
    rnn = dataclasses.replace(c.rnn, activation="elu", gate_clip=2.0) if options else c.rnn

    def loss(rnn):
        options = {"recurrent_dropout": 0.5, "key": KEY, "implementation": "cpu"}
        return rnn(c.x, lengths=[3, 0, 9], **options)[0].sum()

    calls = custom_calls(program := lowered("cpu", jax.grad(loss), rnn))
    assert calls.count("jaxrnn_loop_v2") == 2
    assert not re.search(rf"while.*<{MANY_STEPS}x", program)  # drawing the mask is a loop too


@pytest.mark.parametrize("argument", ["dropout", "recurrent_dropout"])
def test_a_traced_rate(argument):
    c = case("gru", layers=2)

    def run(rate, key=KEY):
        return c.rnn(c.x, key=key, **{argument: rate})[0]

    assert_close(jax.vmap(run)(jnp.float32([0, 0.5])), jnp.stack([c.rnn(c.x)[0], run(0.5)]))
    with pytest.raises(ValueError, match=f"^{argument} .* needs a key"):
        jax.jit(run)(0.0, None)


def test_a_known_rate_is_not_sent_to_the_device():
    rnn, x = jax.device_put(case("gru", layers=2)[::2])
    with jax.transfer_guard("disallow"):
        assert rnn(x, dropout=0.5, key=KEY)[0].shape == (3, 5, 7)


@pytest.mark.parametrize("vendor", ["cudnn", "miopen"])
def test_a_vendor_declines_what_it_lacks(vendor):
    c = case("gru")
    for rnn, arguments, name in [
        (c.rnn, {"all_states": True}, "all_states"),
        (c.rnn, {"recurrent_dropout": 0.5, "key": KEY}, "recurrent_dropout"),
        (dataclasses.replace(c.rnn, repeat_on_skip=True), {"lengths": [1, 2, 3]}, "repeat"),
    ]:
        with pytest.raises(jaxrnn.UnsupportedError, match=name):
            rnn(c.x, implementation=vendor, **arguments)
    jax.eval_shape(lambda: rnn(c.x, implementation=vendor))  # with no step to skip


def test_forget_bias_changes_that_gate_alone():
    plain, biased = (jaxrnn.LSTM.init(KEY, 3, 4, forget_bias=b).layers[0][0] for b in (None, 3))
    want = np.where(np.arange(16) // 4 == 1, 3, plain.b_ih + plain.b_hh)
    assert_close((biased.b_ih + biased.b_hh, biased.w_hh), (want, plain.w_hh))
    with pytest.raises(ValueError, match="forget_bias needs bias"):
        jaxrnn.LSTM.init(KEY, 3, 4, bias=False, forget_bias=1.0)


@pytest.mark.parametrize("name", ["input_size", "hidden_size", "num_layers", "proj_size"])
def test_a_huge_size_is_refused_at_once(name):
    with pytest.raises(ValueError, match=f"{name} must be at most"):
        jaxrnn.LSTM.init(KEY, **{"input_size": 1, "hidden_size": 2, name: 2**31})


def test_layers_of_mixed_widths_are_told_that_they_share_one():
    layers = case("gru").rnn.layers + case("gru", inputs=7, hidden=5).rnn.layers
    with pytest.raises(ValueError, match="share H = 7"):
        jaxrnn.GRU(layers)(case("gru").x)


@pytest.mark.parametrize("aid, value", [(jax.debug_nans, np.nan), (jax.debug_infs, np.inf)])
def test_jaxs_debugging_aids_report_what_a_kernel_gave(aid, value):
    rnn = jaxrnn.SimpleRNN([[jaxrnn.Weights([[1.0]], [[1.0]])]], activation="relu")
    x, gates = np.full((3, 1), value), np.zeros(4)
    with aid(True):
        assert rnn(np.ones((3, 1)))[1] == 3
        for call in (lambda: rnn(x), lambda: jaxrnn.cells.lstm(gates, x[0])):
            with pytest.raises(FloatingPointError, match="encountered in"):
                call()
