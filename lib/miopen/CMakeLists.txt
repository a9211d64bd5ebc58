# No GPU library is linked and no ROCm is needed: api.cc finds MIOpen and HIP at run time.
target_sources(_jaxrnn PRIVATE api.cc handlers.cc network.cc)
