//! Certificate compression (RFC 8879), done once for each certificate.
//!
//! rustls's own cache is one locked list for a whole configuration, which thousands of certificates would overflow.

use rustls::CertificateCompressionAlgorithm;
use rustls::compress::{BROTLI_COMPRESSOR, CertCompressor, CompressionFailed, CompressionLevel, ZLIB_COMPRESSOR};

use super::context;

/// These are in our order of preference.
pub static COMPRESSORS: [&dyn CertCompressor; 2] = [&Cached(BROTLI_COMPRESSOR), &Cached(ZLIB_COMPRESSOR)];

/// Keeps its result with the certificate that the present handshake has chosen.
#[derive(Debug)]
struct Cached(&'static dyn CertCompressor);

impl CertCompressor for Cached {
    fn compress(&self, input: Vec<u8>, _: CompressionLevel) -> Result<Vec<u8>, CompressionFailed> {
        // The other level takes milliseconds, which a shard cannot spare, to save a few bytes.
        let compress = |input: &[u8]| self.0.compress(input.to_vec(), CompressionLevel::Interactive).ok();
        let certificate = context::with(|context| context.certificate.take()).ok_or(CompressionFailed)?;
        certificate.compressed.get_or_make(self.algorithm().into(), input, compress).ok_or(CompressionFailed)
    }

    fn algorithm(&self) -> CertificateCompressionAlgorithm {
        self.0.algorithm()
    }
}
