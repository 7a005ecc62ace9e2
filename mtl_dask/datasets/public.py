"""School, Landmine, SRBCT, Yeast and Office-Caltech, read from the files their sources publish.

Each loader keeps its files in `cache`: by default $MTL_DASK_DATA, else the user's cache folder.
With `download=False`, a file that is missing or damaged there is an error.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.io import arff, loadmat

from mtl_dask.datasets.cache import Cache, original
from mtl_dask.errors import SettingsError

_ETHNIC_GROUPS = (
    "eswi african arab bangladeshi caribbean greek indian pakistani se_asian turkish other"
)
_SCHOOL_FEATURES = [
    *(f"year_{year}" for year in (1985, 1986, 1987)),
    *("pct_free_meals", "pct_vr1", "gender_female", "gender_male"),
    *(f"vr_band_{band}" for band in (3, 1, 2)),
    *(f"ethnic_{group}" for group in _ETHNIC_GROUPS.split()),
    *("school_mixed", "school_boys", "school_girls"),
    *("denom_maintained", "denom_church_of_england", "denom_roman_catholic"),
]
_DOMAINS = {"amazon": "amazon", "caltech": "Caltech10", "dslr": "dslr", "webcam": "webcam"}


@dataclass(frozen=True, eq=False)
class PublicData:
    """Ready for `Estimator(data.task_column).fit(data.X, data.y)`."""

    X: pd.DataFrame = field(repr=False)
    #: A frame where each label is a task on the same rows.
    y: pd.Series | pd.DataFrame = field(repr=False)
    task_column: str | None
    #: Whom to cite.
    credit: str
    #: For each published split, which rows are its test rows.
    test_rows: tuple[np.ndarray, ...] = field(default=(), repr=False)


def fetch_school(cache: Cache = None, *, download: bool = True) -> PublicData:
    """The exam scores of 15,362 pupils at 139 London schools, with ten 75/25 splits."""
    data = loadmat(original("school_b.mat", cache, download))
    rows = np.arange(1, len(data["y"]) + 1)
    # The last of the source's columns is a constant.
    X = pd.DataFrame(data["x"][:-1].T.astype(np.int64), columns=_SCHOOL_FEATURES)
    X.insert(0, "school", np.searchsorted(data["task_indexes"].ravel(), rows, side="right"))
    splits = (loadmat(original(f"school_{k}_indexes.mat", cache, download)) for k in range(1, 11))
    return PublicData(
        X,
        pd.Series(data["y"].ravel().astype(np.int64), name="score"),
        "school",
        "Inner London Education Authority; H. Goldstein, The Statistician 40 (1991); coding and "
        "splits by A. Argyriou, T. Evgeniou and M. Pontil, Machine Learning 73 (2008)",
        tuple(np.isin(rows, split["tst"]) for split in splits),
    )


def fetch_landmine(cache: Cache = None, *, download: bool = True) -> PublicData:
    """Nine radar features of 14,820 objects in 29 mine fields, of which 6% are mines."""
    data = loadmat(original("LandmineData.mat", cache, download))
    fields = data["feature"].ravel()
    X = pd.DataFrame(np.vstack(fields), columns=[f"f{j}" for j in range(1, 10)])
    X.insert(0, "field", np.repeat(np.arange(len(fields)) + 1, [len(rows) for rows in fields]))
    return PublicData(
        X,
        pd.Series(np.vstack(data["label"].ravel()).ravel().astype(np.int64), name="mine"),
        "field",
        "Y. Xue, X. Liao, L. Carin and B. Krishnapuram, JMLR 8 (2007)",
    )


def fetch_srbct(cache: Cache = None, *, download: bool = True) -> PublicData:
    """The log expression of 2,308 genes in 88 samples, of four kinds of tumour.

    Five of the 25 test rows are labelled "non-SRBCT", which no training row is.
    """
    try:
        import rdata
    except ImportError as error:
        raise SettingsError("SRBCT is an R file, which needs: pip install rdata") from error
    path = original("khan2001.rda", cache, download)
    data = rdata.read_rda(path, default_encoding="ascii")["khan2001"]
    samples = pd.Index(data["x"].coords["dim_0"].values, name="sample")
    genes = [f"g{j + 1:04}" for j in range(data["x"].shape[1])]
    return PublicData(
        pd.DataFrame(data["x"].values, samples, genes),
        pd.Series(np.asarray(data["y"]), samples, name="tumor"),
        None,
        "J. Khan et al., Nature Medicine 7 (2001), as in the R package sda",
        (np.asarray(samples.str.startswith("TEST")),),
    )


def fetch_yeast(cache: Cache = None, *, download: bool = True) -> PublicData:
    """103 features of 2,417 genes, each with any of 14 functions. The last 917 are test rows."""
    train, test = (
        pd.DataFrame(arff.loadarff(original(f"yeast-{part}.arff", cache, download))[0])
        for part in ("train", "test")
    )
    rows = pd.concat([train, test], ignore_index=True).rename(columns=str.lower)
    return PublicData(
        rows.filter(like="att"),
        rows.filter(like="class").astype(np.int64),
        None,
        "A. Elisseeff and J. Weston, NIPS 14 (2001), as in Mulan",
        (np.arange(len(rows)) >= len(train),),
    )


def fetch_office_caltech(cache: Cache = None, *, download: bool = True) -> PublicData:
    """Counts of 800 SURF words in 2,533 images of ten objects, from four domains."""
    parts = [loadmat(original(f"{name}.mat", cache, download)) for name in _DOMAINS.values()]
    counts = np.vstack([part["fts"] for part in parts])
    X = pd.DataFrame(counts, columns=[f"w{j:03}" for j in range(counts.shape[1])])
    X.insert(0, "domain", np.repeat(list(_DOMAINS), [len(part["fts"]) for part in parts]))
    labels = np.vstack([part["labels"] for part in parts]).ravel().astype(np.int64)
    return PublicData(
        X,
        pd.Series(labels, name="label"),
        "domain",
        "B. Gong, Y. Shi, F. Sha and K. Grauman, CVPR 2012; K. Saenko et al., ECCV 2010 (Office); "
        "G. Griffin, A. Holub and P. Perona, 2007 (Caltech-256)",
    )
