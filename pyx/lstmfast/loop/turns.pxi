# Two threads that take a lane's chunks by turns, for steps that are too short to share.
#
# While one runs a chunk's steps, the other stores its last outputs and multiplies its next inputs.
# Only the state passes between their caches. A chunk goes to whichever thread asks first, so one
# thread alone does them all.

cdef void take_turns(void *argument, int member, int members) noexcept nogil:
    cdef Job *job = <Job *>argument
    cdef lf_barrier *claimed = &job.barriers[0]
    cdef lf_seat finished = lf_seat(&job.barriers[1], member, members, 0, nanoseconds())
    cdef long turn, reached = -1
    cdef Worker w
    w.job, w.graph, w.direction, w.lane = job, job.graph, &job.directions[0], 0
    w.scratch, w.seat = job.scratch + member * job.lane_bytes, lf_seat(NULL, 0, 1, 0, 0)
    take_slices(&w)
    begin_group(&w, &job.groups[0], False)
    if member == 0:
        zero_padding(&w, w.direction.outputs, w.graph.output)
    else:
        record_path(LF_TURNS)
    while not (is_cancelled(&w) or is_dismissed(&finished)):
        turn = count_arrival(claimed)
        while reached < turn:
            if not next_chunk(&w, False):
                return
            reached += 1
        locate_fields(&w)
        load_inputs(&w)
        multiply_input(&w)
        wait_for_arrivals(&finished, turn)
        move_entering_states(&w, LOAD, w.chunk_values)
        run_steps(&w)
        move_leaving_states(&w, STORE, w.chunk_values)
        count_arrival(finished.barrier)
        store_outputs(&w)
