package keyring

import (
	"bytes"
	"encoding/base64"
	"fmt"
)

// Config returns the API server's EncryptionConfiguration. Its first provider writes, and all of them read.
func (r Ring) Config() []byte {
	// The first line gives each step a file of its own, and so a hash that tells whether it was loaded.
	text := fmt.Appendf(nil, "# Written by postern. Change %d %s\n", r.Change, r.Stage)
	text = append(text, "apiVersion: apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration\nresources:\n- resources: [secrets]\n  providers:\n"...)
	const identity = "  - identity: {}\n"
	provider := func(key Key) {
		text = fmt.Appendf(text, "  - %s: {keys: [{name: %q, secret: %q}]}\n", key.Provider, key.Name, base64.StdEncoding.EncodeToString(key.Secret))
	}
	active, encrypts := r.Key(r.Active)
	if encrypts {
		provider(active)
	} else {
		text = append(text, identity...)
	}
	for _, key := range r.Keys {
		if key.Name != r.Active {
			provider(key)
		}
	}
	if encrypts {
		text = append(text, identity...)
	}
	return text
}

// KeyOf returns the name of the key that a value in etcd is stored under, or "" if it is in the clear.
func KeyOf(stored []byte) string {
	rest, encrypted := bytes.CutPrefix(stored, []byte("k8s:enc:"))
	if !encrypted {
		return ""
	}
	// PROVIDER:VERSION:NAME:CIPHERTEXT
	if fields := bytes.SplitN(rest, []byte(":"), 4); len(fields) == 4 && len(fields[2]) > 0 {
		return string(fields[2])
	}
	return "unknown"
}
