# Sharing objects without a GIL. docs/architecture.md has the rules.

cdef extern from "sharing.h" nogil:
    const bint FREE_THREADED "LF_FREE_THREADED"
    unsigned thread_number "lf_thread_number"()
    bint test_and_set "lf_test_and_set"(int *flag)
    void clear_flag "lf_clear"(int *flag)
    void *peek "lf_peek"(void *place)

# Through pointers, since Cython would count references, which all threads then fight over.
cdef extern from "Python.h":
    Py_ssize_t size_of "Py_SIZE"(void *tuple_or_list)
    void **items_of "(void **)PySequence_Fast_ITEMS"(void *tuple_or_list)
