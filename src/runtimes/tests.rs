//! Runtimes whose memory is corrupt.
