"""The 2D single-label sets of MedMNIST (Yang et al. 2023), whose files hold no class names."""

URL = "https://zenodo.org/records/10519652/files/{}.npz?download=1"
SIZES = ("", "_64", "_128", "_224")

_ORGANS = (
    "bladder; left femur; right femur; heart; left kidney; right kidney; liver; left lung; "
    "right lung; pancreas; spleen"
)
# In the order of the labels.
_NAMES = {
    "bloodmnist": "basophil; eosinophil; erythroblast; immature granulocyte; lymphocyte; "
    "monocyte; neutrophil; platelet",
    "breastmnist": "malignant; normal or benign",
    "dermamnist": "actinic keratoses and intraepithelial carcinoma; basal cell carcinoma; "
    "benign keratosis-like lesions; dermatofibroma; melanoma; melanocytic nevi; vascular lesions",
    "octmnist": "choroidal neovascularization; diabetic macular edema; drusen; normal",
    "organamnist": _ORGANS,
    "organcmnist": _ORGANS,
    "organsmnist": _ORGANS,
    "pathmnist": "adipose; background; debris; lymphocytes; mucus; smooth muscle; "
    "normal colon mucosa; cancer-associated stroma; colorectal adenocarcinoma epithelium",
    "pneumoniamnist": "normal; pneumonia",
    "retinamnist": "; ".join(f"diabetic retinopathy grade {grade}" for grade in range(5)),
    "tissuemnist": "collecting duct or connecting tubule; distal convoluted tubule; "
    "glomerular endothelial cells; interstitial endothelial cells; leukocytes; podocytes; "
    "proximal tubule segments; thick ascending limb",
}
CLASSES = {name + size: text.split("; ") for name, text in _NAMES.items() for size in SIZES}
