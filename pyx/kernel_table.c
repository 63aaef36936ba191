/* Compiled once for each instruction set (LF_ISA) and dtype (LF_BITS). */
#include "attention.h"
#include "cells/fused.h"
#include "cells/gru.h"
#include "cells/layer_norm.h"
#include "cells/lstm.h"
#include "cells/masks.h"
#include "cells/rnn.h"
#include "cells/routes.h"
#include "crf.h"
#include "ctc.h"
#include "curves.h"
#include "dropout.h"
#include "filtering.h"
#include "one_hot.h"
#include "losses.h"
#include "maps.h"
#include "mixed.h"
#include "norms.h"
#include "optimizers.h"
#include "packing.h"
#include "patches.h"
#include "product.h"
#include "reductions.h"
#include "rows.h"
#include "softmax.h"
#include "taps.h"
#include "unpacked.h"

#define ENTRY(name) {#name, name##_forward, name##_backward}
static const lf_equation equations[] = {
    ENTRY(lstm_cell),
    ENTRY(lstm_output),
    ENTRY(peephole),
    ENTRY(gru_gates),
    ENTRY(gru_reset),
    ENTRY(gru_output),
    ENTRY(activation),
    ENTRY(layer_norm),
    ENTRY(mask),
    ENTRY(reset),
    ENTRY(zoneout),
    ENTRY(route),
    ENTRY(largest),
    {NULL, NULL, NULL},
};

static const real one = 1;

#define TEXT(name) #name
#define TEXT_OF(macro) TEXT(macro)
#define TABLE(isa, bits) lf_##isa##_float##bits
#define TABLE_OF(isa, bits) TABLE(isa, bits)

const lf_kernels TABLE_OF(LF_ISA, LF_BITS) = {
    .isa = TEXT_OF(LF_ISA),
    .itemsize = sizeof(real),
    .lanes = LANES,
    .byte_offset = BYTE_OFFSET,
    .one = &one,
    .multiply = multiply,
    .multiply_along = multiply_along,
    .multiply_unpacked = multiply_unpacked,
    .look_up = look_up,
    .add_to_hot_rows = add_to_hot_rows,
    .quantize = BY_DTYPE(quantize, NULL),
#ifdef HAS_MIXED_PRECISION
    .measure_inputs = measure_inputs,
    .round_columns = round_columns,
#endif
    .saturate = saturate,
    .pack = pack,
    .pack_transposed = pack_transposed,
    .unpack = unpack,
    .loosen = loosen,
    .tighten = tighten,
    .copy = copy,
    .add_row = add_row,
    .gather = gather,
    .scatter = scatter,
    .unfold = unfold,
    .fold = fold,
    .copy_runs = copy_runs,
    .copy_pairs = copy_pairs,
    .lstm_fused = lstm_fused,
    .gru_fused = gru_fused,
    .equations = equations,
    .functions = functions,
    .map = map,
    .attend = attend,
    .attend_backward = attend_backward,
    .attend_pool_backward = attend_pool_backward,
    .dropout = dropout,
    .sum_down = sum_down,
    .maximum_down = maximum_down,
    .sum_along = sum_along,
    .maximum_along = maximum_along,
    .combine_taps = combine_taps,
    .to_points = to_points,
    .from_points = from_points,
    .are_moderate = are_moderate,
    .apply_curve = apply_curve,
    .apply_slopes = apply_slopes,
    .softmax = softmax,
    .softmax_backward = softmax_backward,
    .layer_norm = layer_norm,
    .add_moments = add_moments,
    .standardise = standardise,
    .pointwise_loss = pointwise_loss,
    .cross_entropy = cross_entropy,
    .ctc = ctc,
    .crf_marginals = crf_marginals,
    .crf_loss = crf_loss,
    .crf_best_path = crf_best_path,
    .norm = norm,
    .update = update,
};
