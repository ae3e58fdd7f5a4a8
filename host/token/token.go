// Package token reads and writes join tokens.
//
// A short token is a password. The full form, K10<hex SHA-256 of the CA file>::<user>:<password>,
// also pins the server's certificate authority.
package token

import (
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"
	"unicode"
)

// The users in the tokens that a server writes. Only the password decides what a token may do.
const (
	ServerUser = "server"
	AgentUser  = "node"
)

const (
	prefix = "K10"
	// MaxLength bounds a token, in bytes.
	MaxLength = 4096
	// StrongPassword is the length from which a random password is beyond guessing.
	StrongPassword = 20
)

// Token is a parsed join token.
type Token struct {
	CAHash   string // lower-case hex; empty in a short token
	User     string // empty in a short token
	Password string
}

// Secrets are the passwords that a server accepts.
type Secrets struct {
	Server string // joins servers and agents, and encrypts the CA keys
	Agent  string // joins agents only
}

// Parse reads either form. Its errors never repeat the token.
func Parse(s string) (Token, error) {
	s = strings.TrimSpace(s)
	switch {
	case s == "":
		return Token{}, errors.New("the token is empty; set token or token-file")
	case len(s) > MaxLength:
		return Token{}, fmt.Errorf("the token is longer than %d bytes; check that token-file names the right file", MaxLength)
	case strings.ContainsFunc(s, unicode.IsControl):
		return Token{}, errors.New("the token holds a line break or another control character; it must be one line")
	}
	rest, prefixed := strings.CutPrefix(s, prefix)
	hash, credentials, separated := strings.Cut(rest, "::")
	if !prefixed || !separated {
		return Token{Password: s}, nil
	}
	if raw, err := hex.DecodeString(hash); err != nil || len(raw) != sha256.Size {
		return Token{}, errors.New("the token's CA hash (between K10 and ::) is not 64 hex digits; copy the whole token from the server again")
	}
	user, password, ok := strings.Cut(credentials, ":")
	if !ok {
		user, password = "", credentials
	}
	if password == "" {
		return Token{}, errors.New("the token ends before its password; copy the whole token from the server again")
	}
	return Token{CAHash: strings.ToLower(hash), User: user, Password: password}, nil
}

// Full returns the token that pins the CA file caPEM.
func Full(caPEM []byte, user, password string) Token {
	return Token{CAHash: HashCA(caPEM), User: user, Password: password}
}

// Text returns the token as users write it. It is not called String, so that it is not printed by accident.
func (t Token) Text() string {
	if t.CAHash == "" {
		return t.Password
	}
	return prefix + t.CAHash + "::" + t.User + ":" + t.Password
}

// String hides the password.
func (t Token) String() string { return "********" }

// HashCA returns the pin for a CA file.
func HashCA(caPEM []byte) string {
	sum := sha256.Sum256(caPEM)
	return hex.EncodeToString(sum[:])
}

// NewPassword returns 130 random bits as text.
func NewPassword() string { return strings.ToLower(rand.Text()) }

// Equal compares passwords in constant time. An empty one matches nothing.
func Equal(a, b string) bool {
	x, y := sha256.Sum256([]byte(a)), sha256.Sum256([]byte(b))
	return subtle.ConstantTimeCompare(x[:], y[:]) == 1 && a != ""
}
