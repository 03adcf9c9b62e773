// The system's headers, in one file so that they can be precompiled.
#include <cmath>
#include <cstring>
