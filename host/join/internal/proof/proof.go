// Package proof is how passwords are stored, and proved without being sent.
package proof

import (
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"encoding/hex"
)

// Hash is how a password is stored and compared. Stored passwords are random,
// so a slow hash would add nothing.
func Hash(password string) string {
	sum := sha256.Sum256([]byte(password))
	return hex.EncodeToString(sum[:])
}

// Of shows that one side of a TLS connection knows a password, without giving
// it away. It is worth nothing on another connection, so it cannot be relayed.
func Of(passwordHash, side string, binding, content []byte) string {
	mac := hmac.New(sha256.New, []byte(passwordHash))
	mac.Write([]byte(side))
	mac.Write(binding)
	mac.Write(content)
	return hex.EncodeToString(mac.Sum(nil))
}

// Binding returns what ties a proof to its connection.
func Binding(state *tls.ConnectionState) ([]byte, error) {
	return state.ExportKeyingMaterial("EXPORTER-postern-join", nil, 32)
}
