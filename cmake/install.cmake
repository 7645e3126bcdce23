include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/shardwise)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(shardwise_command PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
install(TARGETS shardwise EXPORT shardwise)
install(TARGETS shardwise_command)
install(DIRECTORY include/shardwise TYPE INCLUDE)
install(EXPORT shardwise NAMESPACE shardwise:: FILE shardwise-targets.cmake
  DESTINATION ${package_dir})

configure_package_config_file(cmake/shardwise-config.cmake.in shardwise-config.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(shardwise-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/shardwise-config.cmake
  ${PROJECT_BINARY_DIR}/shardwise-config-version.cmake DESTINATION ${package_dir})
