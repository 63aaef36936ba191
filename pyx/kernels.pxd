from libc.stdint cimport int32_t, int64_t, uint64_t


cdef extern from "kernels.h" nogil:
    enum:
        LF_MAX_OPERANDS
        LF_MAX_GATES
        LF_MAP_PLANES, LF_MAP_SOURCES
        LF_MIXED_BLOCK
        LF_ROUNDED_TOGETHER
        LF_TANH
        LF_LINEAR
        LF_SOFTSIGN
        LF_SIGMOID
        LF_FLOATS, LF_INT16, LF_INT8, LF_DOT

    ctypedef struct lf_rows:
        char *data
        ptrdiff_t stride

    ctypedef struct lf_sequences:
        char *data
        ptrdiff_t sequence_stride, time_stride

    ctypedef struct lf_place:
        ptrdiff_t sequence, time

    ctypedef struct lf_grid:
        ptrdiff_t height, width, kernel_height, kernel_width

    ctypedef struct lf_strips:
        char *data
        ptrdiff_t depth_stride, strip_stride

    ctypedef struct lf_product:
        ptrdiff_t rows, depth, strips
        lf_rows left
        ptrdiff_t left_depth_stride
        lf_strips right
        lf_rows start, out
        int descending, start_last, kind, widest

    ctypedef struct lf_rounding:
        int kind
        ptrdiff_t rows, width, words
        lf_rows target, source
        const char *column_scales
        char *spare

    ctypedef struct lf_matrix:
        char *data
        ptrdiff_t gates, units, depth
        int tight

    ctypedef struct lf_activation:
        int curve
        double slope, scale, offset, low, high

    ctypedef struct lf_run:
        ptrdiff_t source, target, count, source_step, target_step

    ctypedef struct lf_op:
        int operands[LF_MAX_OPERANDS]
        ptrdiff_t units, gates
        int variant
        double limit
        lf_activation gate, activation
        int standard
        const lf_run *runs
        ptrdiff_t run_count

    ctypedef struct lf_block:
        const lf_rows *values
        const lf_rows *gradients
        ptrdiff_t rows, first, last
        bint has_tape

    ctypedef void (*lf_pointwise)(const lf_op *, const lf_block *) noexcept nogil

    ctypedef struct lf_equation:
        const char *name
        lf_pointwise forward, backward

    ctypedef void (*lf_fused)(
        const lf_op *, const lf_op *, int, lf_strips, const lf_block *
    ) noexcept nogil

    ctypedef struct lf_plane:
        char *data
        ptrdiff_t row_stride, column_stride

    ctypedef void *lf_elementwise

    ctypedef struct lf_instruction:
        lf_elementwise run
        unsigned char target, has_room, arity
        unsigned char sources[LF_MAP_SOURCES]

    ctypedef struct lf_function:
        const char *name
        int arity
        lf_elementwise run

    ctypedef struct lf_map:
        const lf_instruction *instructions
        int count, operands
        ptrdiff_t tile_rows, tile_width

    ctypedef struct lf_attention:
        ptrdiff_t targets, sources, key_width, value_width
        lf_rows queries, keys, values, weights, outputs
        char *score
        const unsigned char *visible

    ctypedef struct lf_window:
        int kind
        ptrdiff_t rows, size, width
        const lf_rows *taps
        lf_rows y, weights

    enum:
        LF_POINTS, LF_POINT_OF_BIAS

    ctypedef struct lf_tiles:
        ptrdiff_t count, rows, groups, width
        char *steps[8]
        ptrdiff_t stride
        lf_rows points
        ptrdiff_t point_stride, group_stride

    ctypedef struct lf_norm:
        ptrdiff_t rows, width
        lf_rows x, dy, out
        const char *weights
        char *d_weights
        double epsilon

    enum:
        LF_ELU, LF_GELU, LF_GELU_TANH, LF_SILU, LF_SOFTPLUS
        LF_MEAN_OF_TAPS, LF_MAX_OF_TAPS, LF_WEIGHTED_TAPS
        LF_SQUARED, LF_ABSOLUTE, LF_HUBER, LF_QUANTILE, LF_LOGISTIC, LF_SOFTMAX
        LF_DESCENT, LF_MOMENTUM, LF_NESTEROV, LF_ADAM

    ctypedef struct lf_loss:
        int kind
        ptrdiff_t classes
        const char *outputs
        const char *targets
        const char *weights
        const char *settings
        char *gradient
        double uniform_weight, setting

    ctypedef struct lf_watch:
        pass

    bint lf_should_stop(lf_watch *watch, ptrdiff_t step)

    ctypedef struct lf_ctc:
        ptrdiff_t frames, classes, blank, count
        const ptrdiff_t *labels
        const char *logits
        char *gradient
        char *scratch
        double weight
        lf_watch *watch

    ctypedef struct lf_crf:
        ptrdiff_t steps, tags, width
        lf_rows scores, marginals, logs, shares, sums
        ptrdiff_t *path
        lf_rows ends, into, out_of, factors_into, factors_out_of
        double *gradient
        lf_rows pairs
        double highest, weight
        lf_watch *watch

    ctypedef struct lf_update:
        int rule
        const char *weights
        const char *gradient
        char *updated
        char *mean
        char *square
        double gradient_scale, gradient_limit, decay, shrink, rate, beta1, beta2, epsilon

    ctypedef struct lf_kernels:
        const char *isa
        ptrdiff_t itemsize, lanes, byte_offset
        const void *one

        void (*multiply)(const lf_product *) noexcept nogil
        void (*multiply_along)(const lf_product *) noexcept nogil
        void (*multiply_unpacked)(
            lf_rows, lf_rows, ptrdiff_t, const lf_matrix *, const char *, ptrdiff_t, ptrdiff_t, bint
        ) noexcept nogil
        void (*look_up)(const lf_product *) noexcept nogil
        void (*add_to_hot_rows)(const lf_product *) noexcept nogil
        void (*quantize)(const lf_rounding *) noexcept nogil
        void (*measure_inputs)(char *, char *, lf_matrix) noexcept nogil
        void (*round_columns)(
            lf_strips, lf_strips, ptrdiff_t, ptrdiff_t, const char *
        ) noexcept nogil
        double (*saturate)(int, ptrdiff_t) noexcept nogil

        void (*pack)(lf_strips, lf_matrix, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*pack_transposed)(lf_strips, lf_matrix, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*unpack)(lf_matrix, lf_strips, ptrdiff_t, ptrdiff_t, int) noexcept nogil
        void (*loosen)(lf_rows, ptrdiff_t, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*tighten)(lf_rows, ptrdiff_t, ptrdiff_t, ptrdiff_t) noexcept nogil

        void (*copy)(lf_rows, lf_rows, ptrdiff_t, ptrdiff_t, int) noexcept nogil
        void (*add_row)(void *, const void *, ptrdiff_t) noexcept nogil
        void (*gather)(
            lf_rows, const lf_sequences *, const lf_place *, ptrdiff_t, ptrdiff_t, int
        ) noexcept nogil
        void (*scatter)(
            const lf_sequences *, lf_rows, const lf_place *, ptrdiff_t, ptrdiff_t, ptrdiff_t
        ) noexcept nogil
        void (*unfold)(lf_rows, lf_rows, lf_grid, ptrdiff_t, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*fold)(lf_rows, lf_rows, lf_grid, ptrdiff_t, ptrdiff_t, ptrdiff_t) noexcept nogil

        void (*copy_runs)(char *, const char *, const int32_t *, ptrdiff_t) noexcept nogil
        void (*copy_pairs)(char *, const char *, const int32_t *, ptrdiff_t) noexcept nogil

        lf_fused lstm_fused, gru_fused
        const lf_equation *equations
        const lf_function *functions
        void (*map)(const lf_map *, lf_plane *, ptrdiff_t, ptrdiff_t) noexcept nogil

        void (*attend)(const lf_attention *) noexcept nogil
        void (*attend_backward)(const lf_attention *, const lf_attention *) noexcept nogil
        void (*attend_pool_backward)(const lf_attention *, const lf_attention *) noexcept nogil

        void (*dropout)(char *, const char *, ptrdiff_t, uint64_t, double) noexcept nogil
        void (*sum_down)(char *, lf_rows, ptrdiff_t, ptrdiff_t, double) noexcept nogil
        void (*maximum_down)(char *, int64_t *, lf_rows, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*sum_along)(char *, lf_rows, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*maximum_along)(char *, lf_rows, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*combine_taps)(const lf_window *, const lf_window *) noexcept nogil
        void (*to_points)(const lf_tiles *) noexcept nogil
        void (*from_points)(const lf_tiles *, int) noexcept nogil
        int (*are_moderate)(
            lf_rows, ptrdiff_t, ptrdiff_t, ptrdiff_t, ptrdiff_t, double
        ) noexcept nogil
        void (*apply_curve)(
            const lf_activation *, lf_rows, lf_rows, lf_rows, ptrdiff_t, ptrdiff_t
        ) noexcept nogil
        void (*apply_slopes)(lf_rows, lf_rows, lf_rows, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*softmax)(lf_rows, lf_rows, lf_rows, ptrdiff_t, ptrdiff_t, int) noexcept nogil
        void (*softmax_backward)(
            lf_rows, lf_rows, lf_rows, ptrdiff_t, ptrdiff_t, int
        ) noexcept nogil
        void (*layer_norm)(const lf_norm *) noexcept nogil
        void (*add_moments)(
            double *, lf_rows, lf_rows, const char *, ptrdiff_t, ptrdiff_t
        ) noexcept nogil
        void (*standardise)(
            lf_rows, lf_rows, lf_rows, const char *, ptrdiff_t, ptrdiff_t
        ) noexcept nogil

        double (*pointwise_loss)(const lf_loss *, ptrdiff_t, ptrdiff_t) noexcept nogil
        double (*cross_entropy)(const lf_loss *, ptrdiff_t, ptrdiff_t) noexcept nogil
        double (*ctc)(const lf_ctc *) noexcept nogil
        double (*crf_marginals)(const lf_crf *) noexcept nogil
        double (*crf_loss)(const lf_crf *) noexcept nogil
        double (*crf_best_path)(const lf_crf *) noexcept nogil
        double (*norm)(const char *, ptrdiff_t) noexcept nogil
        void (*update)(const lf_update *, ptrdiff_t, ptrdiff_t) noexcept nogil
