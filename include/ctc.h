/* Connectionist temporal classification: one sequence's loss and gradient.
 *
 * Place j has two states: the blank before label j, and label j. A lane is a place. The forward pass
 * adds paths in log space and records which share of each sum came by which way. The backward pass
 * sends the posterior mass back along those shares, so it needs no exponentials. */
#ifndef LF_CTC_H
#define LF_CTC_H

#include "losses.h"

#define LANE_BEFORE(lane) (lane + LANES - 1)
#define LANE_AFTER(lane) (lane + 1)

/* log(exp(a) + exp(b)), and the share of it that is b's. Either may be −∞. */
INLINE vec v_log_add(vec a, vec b, vec *share) {
    vec odds = v_keep(v_at_most(a, b) > -INFINITY, v_exp(-v_abs(a - b)));
    *share = v_select(b > a, v_splat(1), odds) / (1 + odds);
    return v_at_least(a, b) + v_log1p(odds);
}

/* Rows of `width` places, a whole number of vectors. */
typedef struct {
    ptrdiff_t width;
    /* Log probabilities going forward, and posteriors going back. */
    real *blanks, *labels;
    /* 1 where a label may directly follow the one before, because it differs. */
    real *may_follow;
} ctc_places;

/* `entered` comes in with each label's score at this frame, and leaves with the share of the label's
 * state that has just entered it. `closed` gets the share of each blank that follows a label. */
INLINE void ctc_advance(ctc_places p, real blank_score, real *closed, real *entered) {
    vec earlier = v_splat(-INFINITY), share;
    for (ptrdiff_t j = 0; j < p.width; j += LANES) {
        vec blank = v_load(p.blanks + j), label = v_load(p.labels + j);
        vec gap = v_log_add(blank, V_SHUFFLE(earlier, label, LANE_BEFORE), &share);
        v_store(closed + j, share);
        v_store(p.blanks + j, gap + blank_score);
        vec sum = v_log_add(label, v_select(v_load(p.may_follow + j) > 0, gap, blank), &share);
        v_store(p.labels + j, sum + v_load(entered + j));
        v_store(entered + j, share);
        earlier = label;
    }
}

/* Moves the posteriors a frame back. Returns what the blanks had. */
INLINE real ctc_retreat(ctc_places p, const real *closed, const real *entered) {
    vec later = v_zero(), total = v_zero();
    for (ptrdiff_t j = p.width - LANES; j >= 0; j -= LANES) {
        vec blank = v_load(p.blanks + j), label = v_load(p.labels + j);
        vec entering = label * v_load(entered + j), following = entering * v_load(p.may_follow + j);
        vec gap = blank + following, closing = gap * v_load(closed + j);
        v_store(p.blanks + j, (gap - closing) + (entering - following));
        v_store(p.labels + j, (label - entering) + V_SHUFFLE(closing, later, LANE_AFTER));
        later = closing;
        total += blank;
    }
    return v_total(total)[0];
}

/* Takes the largest log probability off all, so that rounding does not grow with the length. */
INLINE real ctc_recentre(ctc_places p) {
    real largest = largest_of(p.blanks, 2 * p.width);
    if (!(largest > -INFINITY)) return 0;
    for (ptrdiff_t j = 0; j < 2 * p.width; j += LANES)
        v_store(p.blanks + j, v_load(p.blanks + j) - largest);
    return largest;
}

static double ctc(const lf_ctc *task) {
    const ptrdiff_t classes = task->classes, count = task->count, *labels = task->labels;
    const ptrdiff_t width = (count / LANES + 1) * LANES;
    const real *logits = (const real *)task->logits, weight = task->weight;
    real *gradient = (real *)task->gradient, *rows = (real *)task->scratch, *tape = rows + 3 * width;
    const ctc_places p = {width, rows, rows + width, rows + 2 * width};
    for (ptrdiff_t j = 0; j < width; j++) {
        p.blanks[j] = j ? -INFINITY : 0;
        p.labels[j] = -INFINITY;
        p.may_follow[j] = j && j < count && labels[j] != labels[j - 1];
    }

    double loss = 0;
    const ptrdiff_t group = softmax_group(classes);
    for (ptrdiff_t first = 0; first < task->frames; first += group) {
        if (lf_should_stop(task->watch, first / group)) return 0;
        const ptrdiff_t frames = smaller(group, task->frames - first);
        const real *scores = logits + first * classes;
        real *shares = tape + 2 * first * width;
        softmax_sums sums =
            softmax_of(gradient + first * classes, scores, frames, classes, v_splat(weight));
        loss += v_total(v_keep(v_first_lanes(frames), log_total_of(sums)))[0];
        for (ptrdiff_t t = 0; t < frames; t++) {
            real *entered = shares + (2 * t + 1) * width, largest = sums.largest[t];
            v_store(entered + width - LANES, v_splat(-INFINITY));
            for (ptrdiff_t j = 0; j < count; j++)
                entered[j] = scores[t * classes + labels[j]] - largest;
        }
        for (ptrdiff_t t = 0; t < frames; t++)
            ctc_advance(p, scores[t * classes + task->blank] - sums.largest[t],
                        shares + 2 * t * width, shares + (2 * t + 1) * width);
        loss -= ctc_recentre(p);
    }

    vec share, last_label = v_splat(count ? p.labels[count - 1] : -INFINITY);
    loss -= v_log_add(v_splat(p.blanks[count]), last_label, &share)[0];
    memset(p.blanks, 0, 2 * width * sizeof(real));
    p.blanks[count] = weight * (1 - share[0]);
    if (count) p.labels[count - 1] = weight * share[0];
    for (ptrdiff_t t = task->frames - 1; t >= 0; t--) {
        if (lf_should_stop(task->watch, t)) return 0;
        real *row = gradient + t * classes;
        for (ptrdiff_t j = 0; j < count; j++) row[labels[j]] -= p.labels[j];
        row[task->blank] -= ctc_retreat(p, tape + 2 * t * width, tape + (2 * t + 1) * width);
    }
    return loss;
}

#endif
