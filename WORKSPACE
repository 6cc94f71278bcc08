# Python packages come from the active virtualenv, so there is nothing to fetch.
workspace(name = "psboot_workspace")
