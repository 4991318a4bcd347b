// See cl.h.
#pragma once
