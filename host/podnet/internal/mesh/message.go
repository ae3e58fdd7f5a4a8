package mesh

import (
	"crypto/cipher"
	"crypto/ecdh"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/crypto/chacha20poly1305"

	"github.com/postern-project/postern/host/internal/wgkey"
)

// A discovery message shares the socket with WireGuard, whose packets start with 1 to 4:
//
//	magic (4 bytes) | sender's key ID (16) | nonce (24) | sealed message
const (
	magic      = "pst1"
	nonceAt    = len(magic) + len(wgkey.ID{})
	sealedAt   = nonceAt + chacha20poly1305.NonceSizeX
	addressLen = 16 + 2
	// maxOffered bounds the addresses in one message.
	maxOffered = 8
)

type messageKind byte

const (
	kindPing messageKind = 1 + iota
	kindPong
	// kindClose says that the sender has dropped its session.
	kindClose
)

// header is the fixed part of a message.
type header struct {
	Kind messageKind
	// InUse is set by a node that has traffic for the receiver. Only that starts a session.
	InUse bool
	// Session is random, and new each time that the sender sets the receiver up.
	// PeerSession is the receiver's, once the sender has confirmed it.
	Session, PeerSession uint64
	// Counter rises with each message of a session.
	Counter uint64
	// Challenge is random in a ping, and repeated by its pong.
	Challenge uint64
	Count     uint8
}

type message struct {
	header
	// addresses are, in a ping, where the sender may be reached; in a pong, where the ping came from.
	addresses []netip.AddrPort
}

// append pads the message to at least size bytes.
func (m message) append(out []byte, size int) []byte {
	m.addresses = m.addresses[:min(len(m.addresses), maxOffered)]
	m.Count = uint8(len(m.addresses))
	out, _ = binary.Append(out, binary.BigEndian, m.header) // fails only for a type without a fixed size
	for _, address := range m.addresses {
		ip := address.Addr().As16()
		out = binary.BigEndian.AppendUint16(append(out, ip[:]...), address.Port())
	}
	return append(out, make([]byte, max(0, size-len(out)))...)
}

func parseMessage(plain []byte) (m message, ok bool) {
	size, err := binary.Decode(plain, binary.BigEndian, &m.header)
	if err != nil || m.Session == 0 || m.Count > maxOffered || len(plain) < size+int(m.Count)*addressLen {
		return message{}, false
	}
	for field := range slices.Chunk(plain[size:size+int(m.Count)*addressLen], addressLen) {
		m.addresses = append(m.addresses, netip.AddrPortFrom(netip.AddrFrom16([16]byte(field)).Unmap(), binary.BigEndian.Uint16(field[16:])))
	}
	return m, true
}

// senderOf returns who a packet claims to be from, if it is a discovery message.
func senderOf(packet []byte) (wgkey.ID, bool) {
	if len(packet) < sealedAt || string(packet[:len(magic)]) != magic {
		return wgkey.ID{}, false
	}
	return wgkey.ID(packet[len(magic):nonceAt]), true
}

// A sealer protects the messages between two nodes with keys that only those two
// can derive. Each direction has its own, so a message cannot be sent back to its author.
type sealer struct {
	self    wgkey.ID
	out, in cipher.AEAD
}

func newSealer(self wgkey.Private, peer wgkey.Public) (*sealer, error) {
	public, err := ecdh.X25519().NewPublicKey(peer[:])
	if err != nil {
		return nil, err
	}
	secret, err := self.Exchange.ECDH(public)
	if err != nil {
		return nil, err
	}
	from := func(sender wgkey.Public) (cipher.AEAD, error) {
		key, err := hkdf.Key(sha256.New, secret, sender[:], "postern path discovery", chacha20poly1305.KeySize)
		if err != nil {
			return nil, err
		}
		return chacha20poly1305.NewX(key)
	}
	s := &sealer{self: self.Public().ID()}
	if s.out, err = from(self.Public()); err == nil {
		s.in, err = from(peer)
	}
	return s, err
}

// seal returns a packet of at least size bytes.
func (s *sealer) seal(m message, size int) []byte {
	var nonce [chacha20poly1305.NonceSizeX]byte
	_, _ = rand.Read(nonce[:]) // never fails
	plain := m.append(nil, size-sealedAt-chacha20poly1305.Overhead)
	return s.out.Seal(slices.Concat([]byte(magic), s.self[:], nonce[:]), nonce[:], plain, nil)
}

// open takes a packet that senderOf has accepted.
func (s *sealer) open(packet []byte) (message, bool) {
	plain, err := s.in.Open(nil, packet[nonceAt:sealedAt], packet[sealedAt:], nil)
	if err != nil {
		return message{}, false
	}
	return parseMessage(plain)
}
