/* What the drivers know of the kernels: one table per instruction set and dtype.
 *
 * Strides are in bytes, so that one driver serves both dtypes. Inside the engine a row is padded
 * to whole vectors, and a row of several gates holds, for each vector of units in turn, that
 * vector of every gate. A range of units is then one range of columns.
 *
 * Where the last vector of units is mostly padding, products see its gates side by side, in fewer
 * vectors. Such a "tight" row is loosened before an equation reads it.
 */
#ifndef LF_KERNELS_H
#define LF_KERNELS_H

#include <stddef.h>
#include <stdint.h>

#define LF_MAX_OPERANDS 6
#define LF_MAX_GATES 4
#define LF_MAP_PLANES 128
#define LF_MAP_SOURCES 21
/* The points of filtering.h. What is added at the point 1 reaches each output of a tile. */
#define LF_POINTS 8
#define LF_POINT_OF_BIAS 1
/* A tile's outputs all get the rounding of its largest row, so rows that differ in size by more
 * than this factor share none. That holds for silence too, as a norm would magnify the rounding. */
#define LF_TILE_SPREAD 100
/* An int8 row is padded to blocks of this many levels. Saved models rely on it. */
#define LF_MIXED_BLOCK 16
#define LF_ROUNDED_TOGETHER 8

/* A stride of 0 repeats one row. */
typedef struct {
    char *data;
    ptrdiff_t stride;
} lf_rows;

/* A caller's array of (sequence, time, features), whose features are adjacent. */
typedef struct {
    char *data;
    ptrdiff_t sequence_stride, time_stride;
} lf_sequences;

typedef struct {
    ptrdiff_t sequence, time;
} lf_place;

/* A frame of pixels, and the odd-sized kernel that slides over it. */
typedef struct {
    ptrdiff_t height, width, kernel_height, kernel_width;
} lf_grid;

/* The right side of a product, as strips of one vector's width that run down its depth. */
typedef struct {
    char *data;
    ptrdiff_t depth_stride, strip_stride;
} lf_strips;

/* What a product multiplies. LF_DOT more is the same by the CPU's dot-product instructions. */
enum { LF_FLOATS, LF_INT16, LF_INT8, LF_INT16_DOT, LF_INT8_DOT, LF_KINDS };
enum { LF_DOT = LF_INT16_DOT - LF_INT16 };

/* out = start + left · right, where a `start` without data is zero.
 *
 * With integers (integers.h), the words of a row on the left and of a strip on the right are
 * followed by their scale. Weights in int8 are raised by the table's `byte_offset`, and what undoes
 * that comes last in each row on the left. */
typedef struct {
    ptrdiff_t rows, depth, strips;
    lf_rows left;
    ptrdiff_t left_depth_stride;
    lf_strips right;
    lf_rows start, out;
    /* Walk the strips from last to first, to begin with those still in cache. */
    int descending;
    /* Sum from zero and add `start` last, which keeps a long running total accurate. */
    int start_last;
    int kind;
    /* The most strips in a tile, or 0 for any number. */
    int widest;
} lf_product;

/* Rows of `width` floats, times any column scales, to the left side of an integer product. Each row
 * of `target` has room for its words, twice over in int8, and for a vector more. `spare` has room for
 * LF_ROUNDED_TOGETHER padded rows of floats. */
typedef struct {
    int kind;
    ptrdiff_t rows, width, words;
    lf_rows target, source;
    const char *column_scales;
    char *spare;
} lf_rounding;

/* A parameter as users see it: gates × units rows of `depth` elements. */
typedef struct {
    char *data;
    ptrdiff_t gates, units, depth;
    int tight;
} lf_matrix;

enum { LF_TANH, LF_LINEAR, LF_SOFTSIGN, LF_SIGMOID };
/* Only include/curves.h has these. LF_ELU is scale · (x, or below zero slope · (exp x − 1)). */
enum { LF_ELU = LF_SIGMOID + 1, LF_GELU, LF_GELU_TANH, LF_SILU, LF_SOFTPLUS };

/* clamp(scale · curve(slope · x) + offset, low, high); LF_LINEAR uses `slope` below zero only.
 * LF_SIGMOID is only clamped, and by bounds that add up to 1. */
typedef struct {
    int curve;
    double slope, scale, offset, low, high;
} lf_activation;

/* `count` numbers go from the units at `source` to those at `target`. Each side has a step of 1, or
 * one of them has 0: then one unit is repeated, or receives them all. */
typedef struct {
    ptrdiff_t source, target, count, source_step, target_step;
} lf_run;

/* One use of a pointwise kernel in a cell. */
typedef struct {
    /* Indices into a block's fields. Field 0 has no data and marks an operand as absent. */
    int operands[LF_MAX_OPERANDS];
    ptrdiff_t units, gates;
    int variant;
    double limit;
    lf_activation gate, activation;
    /* The gate is the sigmoid, the activation is tanh, and nothing is clipped. */
    int standard;
    /* For cells/routes.h. */
    const lf_run *runs;
    ptrdiff_t run_count;
} lf_op;

/* The rows of one time step, and the vectors of units [first, last) to work on. */
typedef struct {
    const lf_rows *values, *gradients;
    ptrdiff_t rows, first, last;
    /* Whether the pass keeps a tape. */
    int has_tape;
} lf_block;

typedef void (*lf_pointwise)(const lf_op *op, const lf_block *block);

typedef struct {
    const char *name;
    lf_pointwise forward, backward;
} lf_equation;

/* A product of field `state` and the two equations after it, as one kernel (cells/fused.h). */
typedef void (*lf_fused)(const lf_op *first, const lf_op *second, int state, lf_strips weights,
                         const lf_block *block);

/* An operand of a map: rows × width elements. */
typedef struct {
    char *data;
    ptrdiff_t row_stride, column_stride;
} lf_plane;

typedef struct lf_instruction lf_instruction;
typedef void (*lf_elementwise)(const lf_plane *planes, const lf_instruction *instruction,
                               ptrdiff_t rows, ptrdiff_t width);

/* planes[target] = run(planes[sources]). With `has_room`, the target's rows are whole vectors. */
struct lf_instruction {
    lf_elementwise run;
    unsigned char target, has_room, arity, sources[LF_MAP_SOURCES];
};

/* An arity of 0 stands for any. */
typedef struct {
    const char *name;
    int arity;
    lf_elementwise run;
} lf_function;

typedef struct {
    const lf_instruction *instructions;
    int count, operands;
    ptrdiff_t tile_rows, tile_width;
} lf_map;

/* One sequence's arrays in include/attention.h, or their gradients, with at least one target and
 * one source. `score` and `visible`, a flag for each source, may be absent. */
typedef struct {
    ptrdiff_t targets, sources, key_width, value_width;
    lf_rows queries, keys, values, weights, outputs;
    char *score;
    const unsigned char *visible;
} lf_attention;

enum { LF_MEAN_OF_TAPS, LF_MAX_OF_TAPS, LF_WEIGHTED_TAPS };

/* `rows` windows of time in include/taps.h, or their gradients. An absent tap has no data. The
 * weights have a row for each tap, and then one for the bias. */
typedef struct {
    int kind;
    ptrdiff_t rows, size, width;
    const lf_rows *taps;
    lf_rows y, weights;
} lf_window;

/* `rows` tiles of `count` steps each, and their values at the points of include/filtering.h. One
 * step has one point, itself. An absent step is NULL. In a step, `groups` of `width` elements lie
 * side by side. At a point they lie `group_stride` apart, and each has room for a vector more. */
typedef struct {
    ptrdiff_t count, rows, groups, width;
    char *steps[LF_POINTS];
    ptrdiff_t stride;
    lf_rows points;
    ptrdiff_t point_stride, group_stride;
} lf_tiles;

/* Layer norm gives y, or for a `dy` with data, dx if `out` has data. The weights are a row for the
 * weight and one for the bias. Their gradient is added to such rows, each a vector longer. */
typedef struct {
    ptrdiff_t rows, width;
    lf_rows x, dy, out;
    const char *weights;
    char *d_weights;
    double epsilon;
} lf_norm;

enum { LF_SQUARED, LF_ABSOLUTE, LF_HUBER, LF_QUANTILE, LF_LOGISTIC, LF_SOFTMAX };

/* Contiguous arrays. LF_SOFTMAX has a label and a weight for each row of `classes` outputs, and the
 * others a target and a weight for each output. */
typedef struct {
    int kind;
    ptrdiff_t classes;
    const char *outputs, *targets, *weights, *settings;
    char *gradient;
    /* These stand in where the arrays are absent. The setting is Huber's delta or the quantile. */
    double uniform_weight, setting;
} lf_loss;

/* How a long job learns that it should stop. Its results are then thrown away. */
typedef struct lf_watch {
    int (*is_cancelled)(struct lf_watch *watch);
    /* Only the steps that have none of these bits ask. */
    ptrdiff_t skipped_steps;
} lf_watch;

/* A short job has no watch. */
static inline int lf_should_stop(lf_watch *watch, ptrdiff_t step) {
    return watch && !(step & watch->skipped_steps) && watch->is_cancelled(watch);
}

/* One sequence: contiguous (frames, classes) logits and their gradient, and `count` labels. The
 * scratch has room for (2 · frames + 3) · (count + lanes) elements. */
typedef struct {
    ptrdiff_t frames, classes, blank, count;
    const ptrdiff_t *labels;
    const char *logits;
    char *gradient, *scratch;
    double weight;
    lf_watch *watch;
} lf_ctc;

/* One sequence of at least one step. Every row has an element for each tag. All but the scores are
 * padded to a `width` of whole vectors: `factors_out_of` with 1, and other inputs with 0. */
typedef struct {
    ptrdiff_t steps, tags, width;
    /* A row for each step. The last three are scratch. */
    lf_rows scores, marginals, logs, shares, sums;
    /* The true tags for the loss, or room for the best ones. */
    ptrdiff_t *path;
    /* A row of weights for the first tag and one for the last, the transitions into and out of each
     * tag, and exp(transitions − highest). */
    lf_rows ends, into, out_of, factors_into, factors_out_of;
    /* The loss adds to the gradient, which has the rows of `into` and then those of `ends`. It uses
     * a row of `pairs` for each tag as scratch. */
    double *gradient;
    lf_rows pairs;
    double highest, weight;
    lf_watch *watch;
} lf_crf;

enum { LF_DESCENT, LF_MOMENTUM, LF_NESTEROV, LF_ADAM };

/* g = clamp(gradient_scale · gradient, ±gradient_limit) + decay · weights moves the rule's moments
 * in place, and updated = shrink · weights − rate · (the rule's step). */
typedef struct {
    int rule;
    const char *weights, *gradient;
    char *updated, *mean, *square;
    double gradient_scale, gradient_limit, decay, shrink, rate, beta1, beta2, epsilon;
} lf_update;

typedef struct {
    const char *isa;
    ptrdiff_t itemsize, lanes, byte_offset;
    const void *one;

    void (*multiply)(const lf_product *product);
    void (*multiply_along)(const lf_product *product);
    void (*multiply_unpacked)(lf_rows out, lf_rows left, ptrdiff_t rows, const lf_matrix *weights,
                              const char *bias, ptrdiff_t first, ptrdiff_t last, int add);
    void (*look_up)(const lf_product *product);
    void (*add_to_hot_rows)(const lf_product *product);
    void (*quantize)(const lf_rounding *rounding);
    /* For mixed precision (mixed.h). They are NULL where int16 is no faster than floats. */
    void (*measure_inputs)(char *sizes, char *inverses, lf_matrix weights);
    void (*round_columns)(lf_strips to, lf_strips from, ptrdiff_t depth, ptrdiff_t strips,
                          const char *factors);
    /* Runs multiply-adds in registers alone, and returns how many lanes' worth. */
    double (*saturate)(int kind, ptrdiff_t rounds);

    void (*pack)(lf_strips to, lf_matrix from, ptrdiff_t first, ptrdiff_t last);
    void (*pack_transposed)(lf_strips to, lf_matrix from, ptrdiff_t first, ptrdiff_t last);
    void (*unpack)(lf_matrix to, lf_strips from, ptrdiff_t first, ptrdiff_t last, int add);
    void (*loosen)(lf_rows tails, ptrdiff_t rows, ptrdiff_t gates, ptrdiff_t live);
    void (*tighten)(lf_rows tails, ptrdiff_t rows, ptrdiff_t gates, ptrdiff_t live);

    void (*copy)(lf_rows to, lf_rows from, ptrdiff_t rows, ptrdiff_t width, int add);
    /* By address: copying a struct that was just filled in would stall. */
    void (*add_row)(void *to, const void *from, ptrdiff_t width);
    void (*gather)(lf_rows to, const lf_sequences *from, const lf_place *places, ptrdiff_t rows,
                   ptrdiff_t width, int add);
    void (*scatter)(const lf_sequences *to, lf_rows from, const lf_place *places, ptrdiff_t rows,
                    ptrdiff_t width, ptrdiff_t gates);
    void (*unfold)(lf_rows patches, lf_rows pixels, lf_grid grid, ptrdiff_t first, ptrdiff_t count,
                   ptrdiff_t channels);
    void (*fold)(lf_rows patches, lf_rows pixels, lf_grid grid, ptrdiff_t first, ptrdiff_t count,
                 ptrdiff_t channels);

    void (*copy_runs)(char *to, const char *from, const int32_t *runs, ptrdiff_t count);
    void (*copy_pairs)(char *to, const char *from, const int32_t *pairs, ptrdiff_t count);

    lf_fused lstm_fused, gru_fused;
    /* Each ends with an entry without a name. */
    const lf_equation *equations;
    const lf_function *functions;
    void (*map)(const lf_map *program, lf_plane *planes, ptrdiff_t rows, ptrdiff_t width);

    void (*attend)(const lf_attention *attention);
    void (*attend_backward)(const lf_attention *attention, const lf_attention *gradients);
    void (*attend_pool_backward)(const lf_attention *attention, const lf_attention *gradients);

    void (*dropout)(char *to, const char *from, ptrdiff_t width, uint64_t seed, double rate);
    void (*sum_down)(char *to, lf_rows from, ptrdiff_t rows, ptrdiff_t width, double divisor);
    void (*maximum_down)(char *to, int64_t *winners, lf_rows from, ptrdiff_t rows, ptrdiff_t width);
    void (*sum_along)(char *to, lf_rows from, ptrdiff_t rows, ptrdiff_t width);
    void (*maximum_along)(char *to, lf_rows from, ptrdiff_t rows, ptrdiff_t width);
    void (*combine_taps)(const lf_window *window, const lf_window *gradients);
    void (*to_points)(const lf_tiles *tiles);
    /* LF_POINTS steps can only be added to. */
    void (*from_points)(const lf_tiles *tiles, int adds);
    int (*are_moderate)(lf_rows x, ptrdiff_t rows, ptrdiff_t width, ptrdiff_t run, ptrdiff_t step,
                        double least_size);
    void (*apply_curve)(const lf_activation *curve, lf_rows out, lf_rows slopes, lf_rows x,
                        ptrdiff_t rows, ptrdiff_t width);
    void (*apply_slopes)(lf_rows dx, lf_rows slopes, lf_rows dy, ptrdiff_t rows, ptrdiff_t width);
    void (*softmax)(lf_rows out, lf_rows probabilities, lf_rows x, ptrdiff_t rows, ptrdiff_t width,
                    int is_log);
    void (*softmax_backward)(lf_rows dx, lf_rows probabilities, lf_rows dy, ptrdiff_t rows,
                             ptrdiff_t width, int is_log);
    void (*layer_norm)(const lf_norm *norm);
    void (*add_moments)(double *sums, lf_rows x, lf_rows d, const char *mean, ptrdiff_t rows,
                        ptrdiff_t width);
    void (*standardise)(lf_rows y, lf_rows x, lf_rows d, const char *factors, ptrdiff_t rows,
                        ptrdiff_t width);

    double (*pointwise_loss)(const lf_loss *loss, ptrdiff_t first, ptrdiff_t last);
    double (*cross_entropy)(const lf_loss *loss, ptrdiff_t first, ptrdiff_t last);
    double (*ctc)(const lf_ctc *task);
    double (*crf_marginals)(const lf_crf *task);
    double (*crf_loss)(const lf_crf *task);
    double (*crf_best_path)(const lf_crf *task);
    double (*norm)(const char *values, ptrdiff_t count);
    void (*update)(const lf_update *update, ptrdiff_t first, ptrdiff_t last);
} lf_kernels;

#endif
