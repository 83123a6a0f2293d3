"""`from_tensorflow`, against eager TensorFlow and its `GradientTape`."""

import collections
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal

import hlocall
from hlocall import HloCallError, from_tensorflow

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

X = normal(3, 4)
KEYS = jax.random.key(0), jax.random.key(1)
Pair = collections.namedtuple("Pair", "second first")


@tf.custom_gradient
def reversal(x):
    return tf.identity(x), lambda cotangent: -2 * cotangent


class Network(tf.Module):
    def __init__(self):
        self.layers = [{"w": tf.Variable(normal(4, 4, seed=seed) / 2)} for seed in (1, 2)]
        self.tied, self.unused = self.layers[0]["w"], tf.Variable(1.0)
        self.mean, self.table = tf.Variable(tf.ones(4), trainable=False), tf.constant(normal(50, 4))

    @tf.function(input_signature=[tf.TensorSpec([None, 4])])
    def __call__(self, x):
        h = reversal(x @ self.tied) @ self.layers[1]["w"] + self.table[7]
        self.mean.assign_add(tf.reduce_mean(h, 0))
        return tf.tanh(h @ self.tied) * tf.stop_gradient(h)


def assert_like_the_tape(imported, f, variables, x):
    """The outputs, and the gradients of the input and of `variables`, which are the params by name."""
    module, params, buffers = imported
    assert params.keys() == variables.keys()
    call = lambda params, x: module(params, buffers, x)[0]
    got, pull = jax.vjp(call, params, x)
    with tf.GradientTape() as tape:
        tape.watch(tensor := tf.constant(x))
        want = f(tensor)
    cotangent = normal(*want.shape, seed=9)
    gradients = tape.gradient(want, (variables, tensor), tf.constant(cotangent), unconnected_gradients="zero")
    assert_close(got, want.numpy())
    wanted = [tf.convert_to_tensor(g).numpy() for g in tf.nest.flatten(gradients)]
    assert_close(jax.tree.leaves(pull(jnp.asarray(cotangent))), wanted)


@pytest.mark.parametrize("form", ["module", "method", "path", "loaded"])
def test_names_state_and_gradient_rules_are_carried_over(form, tmp_path):
    model = Network()
    tf.saved_model.save(model, str(tmp_path))
    forms = {"module": model, "method": model.__call__, "path": tmp_path}
    module, params, buffers = imported = from_tensorflow(forms.get(form) or tf.saved_model.load(str(tmp_path)), (X,))
    assert model.mean.numpy().tolist() == buffers["mean"].tolist() == [1, 1, 1, 1]
    changed = module(params, buffers, x=X)[1]
    variables = {"tied": model.tied, "layers.1.w": model.layers[1]["w"], "unused": model.unused}
    assert_like_the_tape(imported, model, variables, X)
    assert_close(changed["mean"], model.mean.numpy())


def keras_model():
    layers = keras.layers.Dense(4, trainable=False), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)
    return keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(2, "relu")])


def test_trained_weights_go_back_into_a_keras_model():
    model = keras_model()
    module, params, buffers = from_tensorflow(model, (X,), {"training": True})
    assert list(params) == [v.path for v in model.trainable_weights]
    assert list(buffers) == [v.path for v in model.non_trainable_weights]

    def loss(params):
        outputs, changed = module(params, buffers, X, rng=KEYS[0])
        return outputs.sum(), changed

    gradients, buffers = jax.grad(loss, has_aux=True)(params)
    params, before = jax.tree.map(lambda w, g: w + g, params, gradients), model(X).numpy()
    for variable in model.weights:
        variable.assign((params | buffers)[variable.path])
    evaluation = from_tensorflow(keras.models.clone_model(model), (X,), check=False)[0]
    assert_close(evaluation(params, buffers, X)[0], model(X).numpy())
    assert not np.allclose(model(X), before)


def test_a_model_that_keras_exported_keeps_its_paths(tmp_path):
    model = keras_model()
    model.export(str(tmp_path), verbose=False)
    module, params, buffers = from_tensorflow(tmp_path, (X,))
    assert (params | buffers).keys() == {v.path for v in model.weights}
    assert_close(module(params, buffers, X)[0]["output_0"], model(X).numpy())


def test_a_saved_recurrent_model_has_its_gradient(tmp_path):
    model = keras.Sequential([keras.Input((4, 1)), keras.layers.GRU(2)])
    model.export(str(tmp_path), verbose=False)
    module, params, buffers = from_tensorflow(tmp_path, (X[..., None],), check=False)
    output = lambda *args: (module(*args)[0]["output_0"], {})
    assert_like_the_tape((output, params, buffers), model, {v.path: v.value for v in model.weights}, X[..., None])


def test_a_branch_in_a_function_that_was_traced_before_has_its_gradient():
    f = tf.function(lambda x: tf.cond(x[0, 0] > 0, lambda: tf.sin(x * x), lambda: tf.exp(reversal(x) * x)))
    f(X)
    imported = from_tensorflow(f, (X,), check=False)
    for x in X, -X:
        assert_like_the_tape(imported, f.python_function, {}, x)


def test_variables_that_share_a_name_are_numbered():
    a, b = tf.Variable(2.0), tf.Variable(5.0)
    f = lambda x: a * x + b
    assert_like_the_tape(from_tensorflow(f, (X,)), f, {"Variable#0": a, "Variable#1": b}, X)


def test_a_function_that_closes_over_a_keras_model_knows_its_frozen_weights():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2), keras.layers.Dense(1)])
    model.layers[0].trainable = False
    _, params, buffers = from_tensorflow(lambda x: model(x) + 1, (X,), check=False)
    assert [*buffers, *params] == [v.path for v in model.weights] and len(params) == 2


def test_weights_train_behind_preprocessing_that_has_no_gradient():
    scale, image = tf.Variable(2.0), np.abs(normal(1, 2, 2, 3))
    module, params, buffers = from_tensorflow(lambda x: scale * tf.image.adjust_hue(x, 0.1), (image,))
    loss = lambda params, x: module(params, buffers, x)[0].sum()
    assert_close(jax.grad(loss)(params, image)["Variable"], tf.image.adjust_hue(image, 0.1).numpy().sum())
    with pytest.raises(HloCallError, match="gradient"):
        jax.grad(loss, 1)(params, image)


def test_nested_arguments_and_outputs():
    def f(batch, scale, mode="sum"):
        first, (second, _) = batch.values()
        if tf.reduce_sum(first) > 0:
            first = first * scale
        return {"pair": Pair(first - second, tf.argmax(first, 1)), "both": [first, first], "none": None}

    batch = {"z": np.abs(X), "a": [2 * X, None]}
    module, params, buffers = from_tensorflow(f, (batch, 3), {"mode": "sum"})
    got = module(params, buffers, batch)[0]
    want = {"pair": (3 * abs(X) - 2 * X, abs(X).argmax(1).astype("i")), "both": [3 * abs(X)] * 2}
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want))
    assert got["pair"]._fields == Pair._fields and got["none"] is None
    with pytest.raises(HloCallError, match="fixed at 3"):
        module(params, buffers, batch, 4)
    with pytest.raises(HloCallError, match=r"batch\.z has the shape \(2, 4\).*the example's"):
        module(params, buffers, {**batch, "z": X[:2]})


def test_a_complex_gradient_follows_jax():
    z = (X + 1j * X[::-1]).astype(np.complex64)
    module, params, buffers = from_tensorflow(lambda z, unused: z * z * (1 + 2j), (z, z))
    slopes = lambda f: jax.grad(lambda z, unused: jnp.abs(f(z, unused) + 1).sum(), (0, 1))(z, z)
    assert_close(slopes(lambda *args: module(params, buffers, *args)[0]), slopes(lambda z, _: z * z * (1 + 2j)))


@tf.function
def dropped(x):
    return tf.nn.dropout(x, 0.5)


def in_a_loop(x):
    step = lambda i, rows: (i + 1, rows.write(i, dropped(x[i])))
    return tf.while_loop(lambda i, _: i < 2, step, (0, tf.TensorArray(x.dtype, 2)), maximum_iterations=2)[1].stack()


def by_two_layers():
    first, second = (keras.layers.Dropout(0.5, seed=1) for _ in range(2))
    return lambda x: tf.stack([first(x[0], training=True), second(x[1], training=True)])


def from_a_generator():
    generator = tf.random.Generator.from_seed(1)
    return lambda x: x * tf.round(generator.uniform(x.shape)) * 2


DRAWS = {
    "keras": by_two_layers,
    "two_calls": lambda: lambda x: tf.stack([dropped(x[0]), dropped(x[1])]),
    "loop": lambda: in_a_loop,
    "branch": lambda: lambda x: tf.cond(x[0, 0] > 0, lambda: dropped(x), lambda: x),
    "generator": from_a_generator,
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_follow_the_key_and_the_gradient_sees_them(name):
    x = np.ones((2, 200), np.float32)
    module, params, buffers = from_tensorflow(DRAWS[name](), (x,))
    call = lambda x, key: module(params, buffers, x, rng=key)[0]
    first, second = np.asarray(jax.vmap(call, (None, 0))(x, jnp.stack(KEYS)))
    assert set(first.ravel()) == {0, 2} and not buffers
    assert 0.35 < (first != second).mean() < 0.65 and 0.35 < (first[0] != first[1]).mean() < 0.65
    assert_close(jax.grad(lambda x: call(x, KEYS[0]).sum())(x), first)
    with pytest.raises(HloCallError, match="rng="):
        module(params, buffers, x)


def test_other_distributions_are_seeded():
    def f(x):
        integers = tf.random.uniform([500], 3, 6, tf.int32)
        return tf.random.normal([500]), tf.random.truncated_normal([500]), integers, tf.random.categorical(x, 500)

    module, params, buffers = from_tensorflow(f, (logits := np.float32([[0, -99, 0]]),))
    plain, truncated, integers, classes = map(np.asarray, module(params, buffers, logits, rng=KEYS[0])[0])
    assert 0.85 < plain.std() < 1.15 and 1.7 < abs(truncated).max() <= 2
    assert set(integers) == {3, 4, 5} and set(classes[0]) == {0, 2}


def test_draws_from_numpy_fail_the_check():
    generator = np.random.default_rng(0)
    with pytest.raises(HloCallError, match="differs from TensorFlow"):
        from_tensorflow(lambda x: x + generator.random(4, np.float32), (X,))


def doubling(x, **bound):
    return tf.while_loop(lambda h: tf.reduce_sum(h) < 20, lambda h: [reversal(h) * 2], [x], **bound)[0]


def test_a_loop_needs_a_bound_only_for_its_gradient():
    x, bounded = np.float32([1, 2]), lambda x: doubling(x, maximum_iterations=9)
    assert_like_the_tape(from_tensorflow(bounded, (x,)), bounded, {}, x)
    module = pickle.loads(pickle.dumps(from_tensorflow(doubling, (x,))[0]))
    assert module({}, {}, x)[0].tolist() == [8, 16]
    with pytest.raises(HloCallError, match=r"While.*maximum_iterations"):
        jax.grad(lambda x: module({}, {}, x)[0].sum())(x)


def looking_up():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1, 2], [0.5, 1.5]), 0.0)
    return lambda x: table.lookup(tf.cast(x, tf.int32))


def writing_a_weight():
    weight = tf.Variable(1.0, name="weight")
    return lambda x: x * weight.assign_add(1.0)


def sized_by_a_variable():
    size = tf.Variable(2, trainable=False)
    return lambda x: tf.reduce_sum(tf.tile(x, [size, 1]))


REFUSALS = {
    "hash_table": (looking_up, "LookupTableFindV2.*before the call"),
    "strings": (lambda: lambda x: tf.strings.to_number(tf.as_string(x)), "AsString.*no strings"),
    "callback": (lambda: lambda x: tf.py_function(tf.sin, [x], tf.float32), "EagerPyFunc.*Python"),
    "shuffle": (lambda: tf.random.shuffle, "RandomShuffle.*keras.random"),
    "written_weight": (writing_a_weight, "trainable variable weight"),
    "size_from_data": (lambda: lambda x: tf.boolean_mask(x, x > 0), "depends on data"),
    "size_from_a_variable": (sized_by_a_variable, "decides a size"),
    "wrong_example": (lambda: lambda x: x @ x, "cannot trace"),
    "no_model": (lambda: 3, "a callable or the path"),
    "no_folder": (lambda: "missing", "as a SavedModel"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_the_cause_and_the_cure(name):
    make, words = REFUSALS[name]
    with pytest.raises(HloCallError, match=words):
        from_tensorflow(make(), (X,))


def test_a_size_from_an_argument_and_strings_are_refused():
    with pytest.raises(HloCallError, match="Python number"):
        from_tensorflow(lambda x, size: tf.reduce_sum(tf.tile(x, [size, 1])), (X, np.int32(2)))
    with pytest.raises(HloCallError, match="holds strings"):
        from_tensorflow(tf.strings.length, (np.array(["a"]),))


def test_tensorflow_is_told_not_to_fill_a_gpu(monkeypatch):
    told = []
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [kind])
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda *args: told.append(args))
    from_tensorflow(tf.sin, (X,), check=False)
    assert told == [("GPU", True)]


WEIGHTS = {"w": normal(4, 4, seed=1), "unused": normal(2)}


def in_jax(weights, x, ids):
    h = x @ (weights["w"] @ weights["w"].T + jnp.eye(4))
    h = jax.lax.platform_dependent(h, tpu=lambda h: -h, default=lambda h: h)
    return {"y": jnp.tanh(h / 9) * jax.lax.stop_gradient(h), "a": 2 * ids}


def save_from_jax(folder, after=lambda outputs: outputs, polymorphic_shapes=(None, "n, 4", "n"), batch=None, **options):
    from jax.experimental import jax2tf

    model, converted = tf.Module(), jax2tf.convert(in_jax, polymorphic_shapes=polymorphic_shapes, **options)
    model.weights, specs = (
        jax.tree.map(tf.Variable, WEIGHTS),
        [tf.TensorSpec([batch, 4]), tf.TensorSpec([batch], tf.int32)],
    )
    model.__call__ = tf.function(
        lambda x, ids: after(converted(model.weights, x, ids)), specs, autograph=False, jit_compile=True
    )
    tf.saved_model.save(model, str(folder))


def assert_like_jax(module, params, x, after=lambda outputs: outputs):
    ids = np.arange(len(x), dtype=np.int32)
    ours = lambda weights, x: module({f"weights.{key}": w for key, w in weights.items()}, {}, x, ids)[0]
    theirs = lambda weights, x: after(in_jax(weights, x, ids))
    weights = {key.removeprefix("weights."): w for key, w in params.items()}
    slopes = lambda f: jax.grad(lambda *args: f(*args)["y"].sum(), (0, 1))
    assert_close(jax.tree.leaves(ours(weights, x)), jax.tree.leaves(theirs(WEIGHTS, x)))
    assert_close(jax.tree.leaves(slopes(ours)(weights, x)), jax.tree.leaves(slopes(theirs)(WEIGHTS, x)))


@pytest.mark.parametrize("platforms", [["cuda"], ["tpu", "cpu", "cuda"]], ids="+".join)
def test_a_saved_model_from_jax_keeps_its_dynamic_sizes_and_its_pullback(platforms, tmp_path):
    save_from_jax(tmp_path, native_serialization_platforms=platforms)
    module, params, _ = from_tensorflow(tmp_path, (X, np.zeros(3, np.int32)))
    module.save(tmp_path / "model.hlocall")
    assert_like_jax(hlocall.load(tmp_path / "model.hlocall"), params, normal(5, 4))


def test_tensorflows_ops_around_a_jax_function_are_kept(tmp_path):
    after = lambda outputs: {"y": outputs["y"] * 3}
    save_from_jax(tmp_path, after, polymorphic_shapes=None, batch=3, native_serialization_platforms=["cuda"])
    module, params, _ = from_tensorflow(tmp_path, (X, np.zeros(3, np.int32)))
    assert_like_jax(module, params, X, after)


def test_a_jax_function_saved_without_its_gradient_runs_but_has_none(tmp_path):
    save_from_jax(tmp_path, with_gradient=False)
    module, params, _ = from_tensorflow(tmp_path, (X, ids := np.zeros(3, np.int32)))
    assert_close(module(params, {}, X[:2], ids[:2])[0]["y"], in_jax(WEIGHTS, X[:2], ids[:2])["y"])
    with pytest.raises(HloCallError, match="with_gradient"):
        jax.grad(lambda x: module(params, {}, x, ids)[0]["y"].sum())(X)
