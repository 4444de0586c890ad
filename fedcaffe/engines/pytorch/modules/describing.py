"""Turns a user's module into an `Architecture`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping

from fedcaffe.engines.pytorch.device import devices
from fedcaffe.engines.pytorch.modules import survey
from fedcaffe.engines.pytorch.modules.classifier import Classifier, classifier_of
from fedcaffe.engines.pytorch.modules.equivalents import Untraceable
from fedcaffe.engines.pytorch.modules.federating import (
    frozen_parameters,
    layout_of,
    params_of,
    require_federable,
    stored_of,
)
from fedcaffe.engines.pytorch.modules.identity import identity_of
from fedcaffe.engines.pytorch.modules.proof import proven_trace
from fedcaffe.engines.pytorch.modules.recipe import Copies, Recipe, WorkingCopy
from fedcaffe.engines.pytorch.modules.running import Conduct, Tap
from fedcaffe.engines.pytorch.modules.survey import Step, Trial
from fedcaffe.engines.pytorch.text import pretrained
from fedcaffe.engines.pytorch.text.describing import describe_for_tokens
from fedcaffe.nets.architecture import (
    IMAGES,
    Architecture,
    Body,
    ModuleRequest,
    Stored,
    value_named,
)
from fedcaffe.nets.graph import MODULE, Node
from fedcaffe.nets.text_models import TEXT_MODELS
from layers.loading import python_objects
from layers.loading.plugins import raised
from layers.loading.settings import InputError
from layers.user_code.study import active_code


def describe(request: ModuleRequest) -> Architecture:
    doing = "making it"
    code = active_code()
    if code and request.name not in TEXT_MODELS:
        code.need()
    try:
        with devices.isolated():
            copies = Copies(Recipe(request, python_objects.packed(request.name)))
            if request.tokens:
                doing = (
                    f"on rows of {request.image_shape[-1]} tokens (is text.length too long?), it"
                )
                return describe_for_tokens(copies)
            doing = f"on images of shape {request.image_shape}, it"
            return _described(copies)
    except InputError as error:
        raise InputError(f"model {request.name}: {error}") from error
    except (Exception, SystemExit) as error:
        raise InputError(f"model {request.name}: {doing} {raised(error)}") from error
    finally:
        pretrained.release()  # The workers load their own.


def _described(copies: Copies) -> Architecture:
    module = survey.in_mode(copies, training=True)
    require_federable(module)
    training, testing = survey.try_out(copies, True), survey.try_out(copies, False)
    classifier = classifier_of(copies, testing)
    layout = replace(layout_of(module, training, testing), classifier=classifier.keys)
    stored = stored_of(module, layout)
    try:
        train, test = (proven_trace(copies, trial) for trial in (training, testing))
        why_not_traced = None
    except Untraceable as reason:
        working = WorkingCopy(copies.recipe)
        still = frozen_parameters(module, training)
        moving = tuple(key for key in layout.entries if key not in still)
        train, test = (
            _as_it_is(copies, working, trial, classifier, moving, stored)
            for trial in (training, testing)
        )
        resting = [key for key, entry in layout.entries.items() if not entry.lr_mult]
        layout = replace(layout, resting=tuple(resting))
        why_not_traced = str(reason)
    return Architecture(
        name=copies.recipe.request.name,
        bodies=(train, test),
        params=params_of(layout, stored),
        layout=layout,
        stored=stored,
        why_not_traced=why_not_traced,
        gives_probabilities=training.reading.gives_probabilities,
        is_random_in_testing=survey.is_random_in_testing(copies),
        identity=identity_of(copies),
    )


def _as_it_is(
    copies: Copies,
    working: WorkingCopy,
    trial: Trial,
    classifier: Classifier,
    moving: tuple[str, ...],
    stored: Mapping[str, Stored],
) -> Body:
    taps, logits, training = {}, value_named("logits"), trial.is_training
    if classifier.features:
        taps["features@0"] = Tap(classifier.layer, True, classifier.features)
    if not training and (maps := list(filter(_gives_maps, trial.steps))):
        taps[value_named("maps")] = Tap(maps[-1].name, False, maps[-1].given or ())
    doubles = survey.refuses_one_row(copies, training, trial.reading)
    conduct = Conduct(working, training, trial.reading, tuple(taps.values()), doubles, stored)
    attrs: dict[str, Any] = {"conduct": conduct, "moving": moving}
    if not (training or survey.passes_gradients_to_inputs(copies, trial.reading)):
        attrs["stops_gradients"] = True
    node = Node("model", MODULE, (IMAGES,), (logits, *taps), attrs, moving)
    shapes = {value: tap.shape for value, tap in taps.items()}
    shapes[logits] = (trial.classes,)
    shapes[value_named("inside")] = (trial.activations(),)  # For the estimate of memory.
    return Body((node,), shapes, logits)


def _gives_maps(step: Step) -> bool:
    is_map = step.given is not None and len(step.given) == 3 and min(step.given[1:]) > 1
    is_pool = any(kind in type(step.module).__name__ for kind in ("Pool", "Dropout"))
    return is_map and survey.is_leaf(step.module) and not is_pool
