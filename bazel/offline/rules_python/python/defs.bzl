def py_binary(**attributes):
    native.py_binary(**attributes)

def py_test(**attributes):
    native.py_test(**attributes)
