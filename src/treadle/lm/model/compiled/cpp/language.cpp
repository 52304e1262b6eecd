// The library of a language model's kernels.
#include "attention.h"
#include "attention_backward.h"
#include "layers.h"
#include "products.h"
#include "vocabulary.h"
