def bzl_library(**_attributes):
    pass
