"""The names that `model.type` and `--model` take."""

#: The public class behind each. It is imported only when a model of that type is fitted.
MODEL_TYPES = {
    "regressor": "MultiTaskRegressor",
    "classifier": "MultiTaskClassifier",
    "psvr": "MultiTaskPSVR",
    "psvc": "MultiTaskPSVC",
    "dirty-classifier": "DirtyClassifier",
    "dirty-regressor": "DirtyRegressor",
    "logistic": "MultiTaskLogistic",
    "mtl-feat": "MTLFeat",
    "gmtl-feat": "GMTLFeat",
    "mtl-feat-classifier": "MTLFeatClassifier",
    "gmtl-feat-classifier": "GMTLFeatClassifier",
    "med": "MED",
}
