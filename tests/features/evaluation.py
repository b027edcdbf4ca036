import jaxeb as eb
from features import Feature, masks, normal_inputs

DATA, MASKS = normal_inputs(), masks()


def sure(y, se, where):
    return eb.sure(eb.james_stein, eb.Normal(y, se=se, where=where))


FEATURES = {"sure": Feature(sure, DATA, MASKS)}
