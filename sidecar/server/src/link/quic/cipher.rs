//! A TLS 1.3 suite whose QUIC packets are sealed with AEGIS-128X2, at about twice AES-GCM's speed.
//!
//! TLS negotiates it, and AES-128-GCM is offered too. Key schedule, nonces and header protection
//! are those of `TLS_AES_128_GCM_SHA256`. Its number is from the private range, since the registered
//! AEGIS suites derive 16-byte nonces and rustls 12-byte ones, which are padded with zeros here.

use std::sync::LazyLock;

use aegis::aegis128x2::Aegis128X2;
use rustls::{
    CipherSuite, CipherSuiteCommon, Error, SupportedCipherSuite, Tls13CipherSuite,
    crypto::{
        cipher::{AeadKey, Iv, Nonce},
        ring::cipher_suite::TLS13_AES_128_GCM_SHA256,
    },
    quic::{Algorithm, HeaderProtectionKey, PacketKey, Tag},
};

const NUMBER: u16 = 0xff01;
const TAG_BYTES: usize = 16;

fn aes_gcm() -> &'static Tls13CipherSuite {
    TLS13_AES_128_GCM_SHA256.tls13().expect("it is a TLS 1.3 suite")
}

/// Only for QUIC, which seals no TLS records.
pub fn suite() -> SupportedCipherSuite {
    static SUITE: LazyLock<Tls13CipherSuite> = LazyLock::new(|| Tls13CipherSuite {
        common: CipherSuiteCommon { suite: CipherSuite::Unknown(NUMBER), ..aes_gcm().common },
        quic: Some(&Aegis),
        ..*aes_gcm()
    });
    SupportedCipherSuite::Tls13(&SUITE)
}

struct Aegis;

impl Algorithm for Aegis {
    fn packet_key(&self, key: AeadKey, iv: Iv) -> Box<dyn PacketKey> {
        Box::new(Key { key, iv })
    }

    fn header_protection_key(&self, key: AeadKey) -> Box<dyn HeaderProtectionKey> {
        aes_gcm().quic.expect("it is QUIC's initial suite").header_protection_key(key)
    }

    fn aead_key_len(&self) -> usize {
        16
    }
}

struct Key {
    key: AeadKey,
    iv: Iv,
}

impl Key {
    fn for_packet(&self, number: u64) -> Aegis128X2<TAG_BYTES> {
        let mut nonce = [0; 16];
        nonce[4..].copy_from_slice(&Nonce::new(&self.iv, number).0);
        Aegis128X2::new(self.key.as_ref().first_chunk().expect("keys have 16 bytes"), &nonce)
    }
}

impl PacketKey for Key {
    fn encrypt_in_place(
        &self,
        number: u64,
        header: &[u8],
        payload: &mut [u8],
    ) -> Result<Tag, Error> {
        Ok(Tag::from(&self.for_packet(number).encrypt_in_place(payload, header)[..]))
    }

    fn decrypt_in_place<'a>(
        &self,
        number: u64,
        header: &[u8],
        payload: &'a mut [u8],
    ) -> Result<&'a [u8], Error> {
        let (text, tag) = payload.split_last_chunk_mut().ok_or(Error::DecryptError)?;
        let opened = self.for_packet(number).decrypt_in_place(text, tag, header);
        opened.map(|()| &*text).map_err(|_| Error::DecryptError)
    }

    fn tag_len(&self) -> usize {
        TAG_BYTES
    }

    // Both limits are AES-GCM's (RFC 9001, section 6.6), and far below those of AEGIS.
    fn confidentiality_limit(&self) -> u64 {
        1 << 23
    }

    fn integrity_limit(&self) -> u64 {
        1 << 52
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(byte: u8) -> Box<dyn PacketKey> {
        Aegis.packet_key([byte; 32].into(), [9; 12].into())
    }

    fn sealed(number: u64) -> Vec<u8> {
        let mut text = vec![0; 100];
        let tag = key(1).encrypt_in_place(number, b"header", &mut text).unwrap();
        [&text, tag.as_ref()].concat()
    }

    #[test]
    fn each_packet_has_its_own_key_stream() {
        let numbers = (0..62).map(|bit| 1 << bit).chain([0]);
        let streams: std::collections::BTreeSet<_> =
            numbers.map(|n| sealed(n)[..16].to_vec()).collect();
        assert_eq!(streams.len(), 63);
    }

    #[test]
    fn a_packet_opens_only_unchanged_and_with_its_key_number_and_header() {
        let open = |key: Box<dyn PacketKey>, number, header: &[u8], mut packet: Vec<u8>| {
            key.decrypt_in_place(number, header, &mut packet).ok().map(<[u8]>::to_vec)
        };
        assert_eq!(open(key(1), 7, b"header", sealed(7)), Some(vec![0; 100]));
        assert_eq!(open(key(2), 7, b"header", sealed(7)), None);
        assert_eq!(open(key(1), 8, b"header", sealed(7)), None);
        assert_eq!(open(key(1), 7, b"heades", sealed(7)), None);
        for at in 0..sealed(7).len() {
            let mut changed = sealed(7);
            changed[at] ^= 1;
            assert_eq!(open(key(1), 7, b"header", changed), None);
            assert_eq!(open(key(1), 7, b"header", sealed(7)[..at].to_vec()), None);
        }
    }
}
