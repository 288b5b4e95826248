"""Lets the TF1 library's module paths import. A module that really exists comes first."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_PREFIX = "tensor2robot."

# For each old module, its names by the module that has them now. All are under `tensor2robot`.
OLD_MODULES: dict[str, dict[str, str]] = {
    "hooks.async_export_hook_builder": {"training": "AsyncExportHookBuilder"},
    "hooks.gin_config_hook_builder": {"training": "OperativeGinConfigLoggerHookBuilder"},
    "hooks.golden_values_hook_builder": {"training": "GoldenValuesHookBuilder add_golden_tensor"},
    "hooks.hook_builder": {"training": "HookBuilder"},
    "hooks.td3": {"training": "TD3Hooks"},
    "hooks.variable_logger_hook": {"training": "VariableLoggerHook"},
    "input_generators.abstract_input_generator": {"data": "AbstractInputGenerator"},
    "input_generators.default_input_generator": {
        "data": """DefaultConstantInputGenerator DefaultRandomInputGenerator
            DefaultRecordInputGenerator FractionalRecordInputGenerator GeneratorInputGenerator
            MultiEvalRecordInputGenerator WeightedRecordInputGenerator"""
    },
    "layers.bcz_networks": {"research.bcz": "MultiHeadMLP"},
    "layers.mdn": {"layers": "MDNDecoder"},
    "layers.snail": {
        "layers": "AttentionBlock CausalConv CausallyMaskedSoftmax DenseBlock TCBlock"
    },
    "layers.tec": {"layers": "compute_embedding_contrastive_loss"},
    "meta_learning.maml_inner_loop": {"meta_learning": "MAMLInnerLoopGradientDescent"},
    "meta_learning.maml_model": {"meta_learning": "MAMLModel"},
    "meta_learning.meta_example": {"meta_learning": "make_meta_example"},
    "meta_learning.meta_policies": {
        "meta_learning": """FixedLengthSequentialRegressionPolicy MAMLCEMPolicy MAMLRegressionPolicy
            MetaLearningPolicy ScheduledExplorationMAMLRegressionPolicy"""
    },
    "meta_learning.meta_tfdata": {
        "meta_learning": """expand_batch_dims flatten_batch_examples merge_first_n_dims
            multi_batch_apply unflatten_batch_examples"""
    },
    "meta_learning.preprocessors": {
        "meta_learning": """FixedLenMetaExamplePreprocessor MAMLPreprocessorV2
            create_maml_feature_spec create_maml_label_spec"""
    },
    "meta_learning.run_meta_env": {"rollouts": "run_meta_env"},
    "models.abstract_model": {"models": "AbstractT2RModel"},
    "models.classification_model": {"models": "ClassificationModel"},
    "models.critic_model": {"models": "CriticModel"},
    "models.optimizers": {
        "models": """create_adam_optimizer create_constant_learning_rate
            create_exp_decaying_learning_rate create_gradient_descent_optimizer
            create_momentum_optimizer create_moving_average_optimizer default_create_optimizer_fn"""
    },
    "models.regression_model": {"models": "RegressionModel"},
    "models.tpu_model_wrapper": {"models": "TPUT2RModelWrapper"},
    "policies.policies": {
        "policies": """CEMPolicy LSTMCEMPolicy OUExploreRegressionPolicy PerEpisodeSwitchPolicy
            Policy RegressionPolicy ScheduledExplorationRegressionPolicy"""
    },
    "predictors.abstract_predictor": {"predictors": "AbstractPredictor"},
    "predictors.checkpoint_predictor": {"predictors": "CheckpointPredictor"},
    "predictors.ensemble_exported_savedmodel_predictor": {
        "predictors": "EnsembleExportedSavedModelPredictor"
    },
    "predictors.exported_savedmodel_predictor": {"predictors": "ExportedSavedModelPredictor"},
    "preprocessors.abstract_preprocessor": {"preprocessors": "AbstractPreprocessor"},
    "preprocessors.noop_preprocessor": {"preprocessors": "NoOpPreprocessor"},
    "preprocessors.spec_transformation_preprocessor": {
        "preprocessors": "SpecTransformationPreprocessor"
    },
    "preprocessors.tpu_preprocessor_wrapper": {"preprocessors": "TPUPreprocessorWrapper"},
    "proto.t2r_pb2": {"specs.protos": "ExtendedTensorSpec T2RAssets TensorSpecStruct"},
    "research.dql_grasping_lib.run_env": {"rollouts": "run_env"},
    "research.grasp2vec.grasp2vec_model": {
        "research.grasp2vec": "Grasp2VecModel Grasp2VecPreprocessor"
    },
    "research.pose_env.pose_env": {"research.pose_env": "PoseToyEnv"},
    "research.pose_env.pose_env_maml_models": {"research.pose_env": "PoseEnvRegressionModelMAML"},
    "research.pose_env.pose_env_models": {
        "research.pose_env": "PoseEnvContinuousMCModel PoseEnvRegressionModel"
    },
    "research.qtopt.t2r_models": {
        "research.qtopt": "Grasping44E2EOpenCloseTerminateGripperStatusHeightToBottom"
    },
    "research.vrgripper.discrete": {"layers": "DiscreteDecoder"},
    "research.vrgripper.episode_to_transitions": {"research.vrgripper": "make_fixed_length"},
    "research.vrgripper.maf": {"layers": "MAFDecoder"},
    "research.vrgripper.mse_decoder": {"layers": "MSEDecoder"},
    "research.vrgripper.vrgripper_env_meta_models": {
        "research.vrgripper": "VRGripperEnvRegressionModelMAML VRGripperEnvTecModel"
    },
    "research.vrgripper.vrgripper_env_models": {
        "research.vrgripper": """DefaultVRGripperPreprocessor VRGripperDomainAdaptiveModel
            VRGripperRegressionModel"""
    },
    "research.vrgripper.vrgripper_env_wtl_models": {
        "research.vrgripper": "VRGripperEnvSimpleTrialModel VRGripperEnvVisionTrialModel"
    },
    "utils.continuous_collect_eval": {"rollouts": "collect_eval_loop"},
    "utils.global_step_functions": {"models": "exponential_decay piecewise_linear"},
    "utils.image": {"data.pictures": "jpeg_string numpy_to_image_string"},
    "utils.mocks": {"testing": "MockInputGenerator MockT2RModel"},
    "utils.t2r_test_fixture": {"testing": "T2RModelFixture"},
    "utils.tensorspec_utils": {
        "specs": """ExtendedTensorSpec TensorSpecStruct add_sequence_length_specs assert_equal
            assert_equal_spec_or_tensor assert_required assert_valid_spec_structure
            cast_bfloat16_to_float32 cast_float32_to_bfloat16 convert_to_tensorspecstruct
            copy_tensorspec filter_required_flat_tensor_spec filter_spec_structure_by_dataset
            flatten_spec_structure is_encoded_image_spec is_flat_spec_or_tensors_structure
            make_constant_numpy make_placeholders make_random_numpy make_random_tensors
            maybe_ignore_batch pack_flat_sequence_to_spec_structure
            pad_or_clip_tensor_to_spec_shape replace_dtype tensorspec_from_tensors
            validate_and_flatten validate_and_pack""",
        "specs.protos": "EXTRA_ASSETS_DIRECTORY T2R_ASSETS_FILENAME",
        "specs.tf1_functions": """load_t2r_assets_to_file map_feed_dict map_predict_fn_dict
            tensorspec_to_feature_dict write_t2r_assets_to_file""",
    },
    "utils.tfdata": {
        "data": "create_compress_fn create_decompress_fn create_parse_tf_example_fn",
        "data.abstract_input_generator": "get_batch_size",
        "data.tf1_pipelines": """default_input_fn_tmpl get_data_format_and_filenames
            get_data_format_and_filenames_list get_input_fn infer_data_format parallel_read
            serialized_to_parsed""",
    },
    "utils.train_eval": {
        "training": """create_default_exporters create_valid_result_larger
            create_valid_result_smaller predict_from_model train_eval_model"""
    },
    "utils.writer": {"data": "TFRecordReplayWriter"},
}
_OLD_PACKAGES = {path.rpartition(".")[0] for path in OLD_MODULES}


class _Importer:
    """A finder and its loader. Their base classes take longer to import than this package."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        old = name.removeprefix(_PREFIX)
        if old == name or not (old in OLD_MODULES or old in _OLD_PACKAGES):
            return None
        return ModuleSpec(name, self, is_package=old in _OLD_PACKAGES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = OLD_MODULES.get(module.__name__.removeprefix(_PREFIX), {})
        found = {
            name: getattr(importlib.import_module(_PREFIX + home), name)
            for home, names in homes.items()
            for name in names.split()
        }
        text = "A path of the TF1 library. docs/migrating.md says what is gone, and what to use."
        vars(module).update(found, __all__=sorted(found), __doc__=text)


sys.meta_path.append(_Importer())
