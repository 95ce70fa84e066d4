"""Loads a model that LightGBM saved as text, and serves it through `common/tabular`."""

from functools import partial

from pyruntime.backends.base import Config
from pyruntime.backends.common.builtin_backend import BuiltinBackend
from pyruntime.backends.common.tabular.estimator_runner import (
    EstimatorRunner,
    TabularSettings,
    with_batching,
)
from pyruntime.backends.common.tabular.shortcuts import with_shortcut
from pyruntime.backends.lightgbm.booster import load_booster, predictor
from pyruntime.backends.lightgbm.features import LightgbmFeatures

_SUFFIXES = (".txt", ".bst")


class LightgbmBackend(BuiltinBackend):
    def complete_config(self, config: Config) -> Config:
        return with_batching(config)

    def load(self, config: Config) -> None:
        settings = TabularSettings(config, self._instance, _SUFFIXES)
        booster = load_booster(settings.path)
        public = partial(booster.predict, num_threads=settings.threads)
        methods = {"predict": with_shortcut(public, predictor(booster), booster.num_feature())}
        features = LightgbmFeatures.of(booster, allows_absent=settings.answers_as == "kserve")
        self.execute = EstimatorRunner(config, settings, methods, features).execute
        self.is_thread_safe = True
