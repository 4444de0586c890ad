"""`caffe.NetSpec`, `caffe.layers` and `caffe.params`, which write a net from Python."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any, Iterable, Mapping

from fedcaffe.nets.schema import Message, is_repeated, pb
from layers.loading.settings import suggest

_SECTIONS = {
    field.message_type.name.replace("Parameter", ""): field.name
    for field in pb.LayerParameter.DESCRIPTOR.fields
    if field.name.endswith("_param")
}


@dataclass(eq=False)
class Function:
    """A layer. It stands for itself where it has no top."""

    type: str
    bottoms: tuple[Top, ...]
    fields: dict[str, Any]
    ntop: int
    in_place: bool


@dataclass(frozen=True)
class Top:
    fn: Function
    n: int

    def to_proto(self) -> Message:
        return to_proto(self)


class _Writer:
    """Layers come after their bottoms' makers. What has no name gets its type and a number."""

    def __init__(self, names: Mapping[Top | Function, str]) -> None:
        self._names = dict(names)
        self._counts: Counter[str] = Counter()
        self._layers: dict[Function, Message] = {}

    def net_of(self, wanted: Iterable[Top | Function]) -> Message:
        for each in wanted:
            self._layer(each.fn if isinstance(each, Top) else each)
        return pb.NetParameter(layer=list(self._layers.values()))

    def _name(self, named: Top | Function, kind: str) -> str:
        if named not in self._names:
            self._counts[kind] += 1
            self._names[named] = f"{kind}{self._counts[kind]}"
        return self._names[named]

    def _layer(self, function: Function) -> Message:
        if function in self._layers:
            return self._layers[function]
        bottoms = []
        for bottom in function.bottoms:  # No comprehension: a deep net needs each stack frame.
            bottoms.append(self._layer(bottom.fn).top[bottom.n])
        kind, tops = function.type, [Top(function, index) for index in range(function.ntop)]
        made = bottoms if function.in_place else [self._name(top, kind) for top in tops]
        name = self._name(tops[0] if tops else function, kind)
        layer = pb.LayerParameter(name=name, type=kind, bottom=bottoms, top=made)
        section = getattr(layer, _SECTIONS[kind]) if kind in _SECTIONS else layer
        for key, value in function.fields.items():
            _assign(section if key in section.DESCRIPTOR.fields_by_name else layer, key, value)
        self._layers[function] = layer
        return layer


def _assign(message: Message, key: str, value: Any) -> None:
    known = message.DESCRIPTOR.fields_by_name
    if key not in known:
        raise AttributeError(f"{message.DESCRIPTOR.name} has no '{key}'{suggest(key, known)}")
    repeats, field = is_repeated(message, key), getattr(message, key)
    for item in value if repeats and isinstance(value, list) else [value]:
        if isinstance(item, dict):
            inner = field.add() if repeats else field
            for pair in item.items():
                _assign(inner, *pair)
        elif repeats:
            field.append(item)
        else:
            setattr(message, key, item)


def to_proto(*tops: Top) -> Message:
    return _Writer({}).net_of(tops)


class NetSpec:
    """A top that is assigned to it, as an attribute or an item, takes that name."""

    tops: dict[str, Top | Function]

    def __init__(self) -> None:
        vars(self)["tops"] = {}

    def __setitem__(self, name: str, top: Top | Function) -> None:
        self.tops[name] = top

    def __getitem__(self, name: str) -> Top | Function:
        return self.tops[name]

    __setattr__, __getattr__ = __setitem__, __getitem__

    def to_proto(self) -> Message:
        return _Writer({top: name for name, top in self.tops.items()}).net_of(self.tops.values())


def _new_layer(
    kind: str, *bottoms: Top, ntop: int = 1, in_place: bool = False, **fields: Any
) -> Any:
    for index, bottom in enumerate(bottoms):
        if not isinstance(bottom, Top):
            raise TypeError(f"{kind}'s bottom {index} is a {type(bottom).__name__}, not a top")
    function = Function(kind, bottoms, fields, ntop, in_place)
    tops = tuple(Top(function, index) for index in range(ntop))
    return tops[0] if ntop == 1 else tops or function


class _Layers:
    def __getattr__(self, kind: str) -> Any:
        return partial(_new_layer, kind)


class _Params:
    def __getattr__(self, kind: str) -> Any:
        return getattr(pb, f"{kind}Parameter")


layers, params = _Layers(), _Params()
