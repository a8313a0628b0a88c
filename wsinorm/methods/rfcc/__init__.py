"""The steps of the default method, as functions of arrays. `methods.rfcc_default` combines them.

Nothing here imports Profile, because loading an older profile needs `migration`.
"""
