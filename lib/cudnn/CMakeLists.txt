# No GPU library is linked and no toolkit is needed: api.cc finds cuDNN and the driver at run time.
target_sources(_jaxrnn PRIVATE activation.cc algorithm.cc api.cc handlers.cc network.cc)
