target_sources(_jaxrnn PRIVATE handlers.cc)
