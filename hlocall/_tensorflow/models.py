"""What a model is called by, and what its variables are called."""

import collections
import inspect
import os
import pathlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from hlocall._errors import BindingError, ReadError
from hlocall._module.signature import positional_parameters

# The names that Keras and `tf.random.Generator` give to the state of their generators.
_SEEDS = ("seed_generator_state", "StateVar")


class Model(NamedTuple):
    function: Callable[..., Any]
    positional: tuple[str, ...]  # The names of the function's positional arguments, as far as they are known.
    owner: Any  # The object among whose attributes the variables are looked for.

    @property
    def is_saved(self) -> bool:
        return hasattr(self.owner, "tensorflow_git_version")  # `tf.saved_model.load` sets it.


class Variable(NamedTuple):
    name: str
    variable: tf.Variable
    is_trainable: bool

    @property
    def is_seed(self) -> bool:
        return self.variable.dtype.is_integer and any(word in self.variable.name for word in _SEEDS)


def open_model(model: Any) -> Model:
    owner = _loaded(pathlib.Path(model)) if isinstance(model, str | os.PathLike) else model
    if callable(owner):
        function = owner
        # The `__call__` of a Keras layer takes any arguments. A restored object's is an attribute of the instance.
        described = owner.call if _is_keras(owner) else getattr(owner, "__dict__", {}).get("__call__", owner)
        receiver = getattr(inspect.unwrap(owner), "__self__", owner)
        owner = getattr(receiver, "target", receiver) if isinstance(owner, tf.types.experimental.Callable) else receiver
    elif hasattr(owner, "signatures"):
        function = described = _default_signature(owner)
    else:
        raise BindingError(
            f"from_tensorflow takes a callable or the path of a SavedModel, not a {type(model).__name__}."
        )
    if isinstance(function, tf.types.experimental.ConcreteFunction):
        args, keywords = function.structured_input_signature or ((), {})
        if not args and len(keywords) == 1:  # A signature takes keywords, whose order is not stored.
            (name,) = keywords
            return Model(
                lambda *args, **kwargs: function(**dict(zip([name], args, strict=False)), **kwargs), (name,), owner
            )
    return Model(function, positional_parameters(described), owner)


def _loaded(path: pathlib.Path) -> Any:
    folder = path.parent if path.name in ("saved_model.pb", "saved_model.pbtxt") else path
    if path.suffix in (".keras", ".h5"):
        raise ReadError(f"{path} is a Keras file. Give from_tensorflow the model of keras.saving.load_model(path).")
    try:
        return tf.saved_model.load(str(folder))
    except Exception as error:  # TensorFlow has errors of many classes for a damaged folder.
        raise ReadError(f"TensorFlow cannot read {folder} as a SavedModel: {error}") from error


def _default_signature(saved: Any) -> Any:
    if "serving_default" in saved.signatures or len(saved.signatures) == 1:
        return saved.signatures.get("serving_default") or next(iter(saved.signatures.values()))
    raise BindingError(
        f"The SavedModel has no __call__ and no default signature. Its signatures are {sorted(saved.signatures)}. "
        "Open it with tf.saved_model.load, and give from_tensorflow one of those or of its functions."
    )


def _is_keras(node: Any) -> bool:
    return hasattr(type(node), "stateless_call")


def variables_of(model: Model, captured: Iterable[tf.Variable]) -> list[Variable]:
    """The owner's variables, and any others that the call uses. Variables that share a name are numbered."""
    found: dict[int, Variable] = {}
    # Only a Keras layer knows which of its variables are frozen.
    known = (entry for owner in (model.owner, *_keras_layers_around(model.function)) for entry in _reachable(owner))
    for entry in *known, *(Variable(_own_name(v), v, v.trainable) for v in captured):
        found.setdefault(id(entry.variable.handle), entry)
    counts = collections.Counter(entry.name for entry in found.values())
    seen: collections.Counter[str] = collections.Counter()

    def numbered(name: str) -> str:
        seen[name] += 1
        return name if counts[name] == 1 else f"{name}#{seen[name] - 1}"

    return [entry._replace(name=numbered(entry.name)) for entry in found.values()]


def _keras_layers_around(function: Any) -> list[Any]:
    """The layers that a function closes over, as `lambda x: model(x, training=True)` does."""
    if not inspect.isfunction(function := inspect.unwrap(function)):
        return []
    names = inspect.getclosurevars(function)
    return [x for x in (*names.nonlocals.values(), *names.globals.values()) if _is_keras(x)]


def _own_name(variable: tf.Variable) -> str:
    return variable.name.removesuffix(":0")


def _reachable(owner: Any) -> Iterator[Variable]:
    """Breadth first, so that a variable comes first by its shortest path."""
    # Keras and Orbax save a plain list of variables, whose own names are their paths.
    is_plain_list = hasattr(owner, "_all_variables") or hasattr(owner, "tf_var_leaves")
    pending: collections.deque[tuple[tuple[str, ...], Any]] = collections.deque([((), owner)])
    seen = {id(owner): owner}
    while pending:
        path, node = pending.popleft()
        if _is_keras(node) or (hasattr(node, "path") and hasattr(node, "assign")):
            for v in getattr(node, "variables", [node]):
                if not isinstance(v.value, tf.Variable):
                    raise BindingError("This Keras model's backend is not TensorFlow. Set KERAS_BACKEND=tensorflow.")
                yield Variable(v.path, v.value, v.trainable)
        elif isinstance(node, tf.Variable):
            yield Variable(_own_name(node) if is_plain_list else ".".join(path), node, node.trainable)
        elif isinstance(node, tf.__internal__.tracking.Trackable):
            for key, child in tf.train.TrackableView.children(node).items():
                if id(child) not in seen and key not in ("optimizer", "signatures"):
                    seen[id(child)] = child
                    pending.append(((*path, key), child))
