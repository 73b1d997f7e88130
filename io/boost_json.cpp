// Boost.JSON's own source, so that only its headers need to be installed.

#include <boost/json/src.hpp>
