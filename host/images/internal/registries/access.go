package registries

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"path/filepath"
	"slices"
	"strings"

	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/textfile"
)

func (f *File) readConfig(entry value) (a Access, _ error) {
	fields, err := entry.fields("auth", "tls")
	if err == nil {
		a.Login, err = readLogin(fields["auth"])
	}
	if err == nil {
		a.TLS, err = readTLS(fields["tls"])
	}
	// An image's name has no :443, and calls Docker Hub docker.io.
	bare := strings.TrimSuffix(strings.ToLower(entry.key), ":443")
	if slices.Contains(hubNames, bare) {
		bare = dockerHub
	}
	f.list(entry.line, bare)
	return a, err
}

func readLogin(section value) (l Login, _ error) {
	fields, err := section.fields("username", "password", "auth", "identity_token")
	if err != nil {
		return l, err
	}
	var encoded string
	var faults [4]error
	l.Username, faults[0] = fields["username"].text()
	l.Password, faults[1] = fields["password"].text()
	l.IdentityToken, faults[2] = fields["identity_token"].text()
	encoded, faults[3] = fields["auth"].text()
	if err := cmp.Or(faults[:]...); err != nil {
		return l, err
	}
	if encoded != "" && l.Username == "" && l.Password == "" {
		pair, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.Join(strings.Fields(encoded), ""), "="))
		if l.Username, l.Password, _ = strings.Cut(string(pair), ":"); err != nil || l.Username == "" || l.Password == "" {
			return l, fields["auth"].errorf("auth is the base64 of USER:PASSWORD")
		}
	}
	if (l.Username == "") != (l.Password == "") && l.IdentityToken == "" {
		return l, section.errorf("auth needs both username and password; put quotes around one that starts with # or &")
	}
	// A block scalar, or echo without -n before base64, adds a line end.
	l.Password, l.IdentityToken = strings.TrimRight(l.Password, "\r\n"), strings.TrimSpace(l.IdentityToken)
	return l, nil
}

func readTLS(section value) (*tls.Config, error) {
	fields, err := section.fields("ca_file", "cert_file", "key_file", "insecure_skip_verify")
	if err != nil {
		return nil, err
	}
	skip, skipErr := fields["insecure_skip_verify"].boolean()
	ca, caErr := readPEM(fields["ca_file"])
	cert, certErr := readPEM(fields["cert_file"])
	key, keyErr := readPEM(fields["key_file"])
	if err := cmp.Or(skipErr, caErr, certErr, keyErr); err != nil || !skip && ca == nil && cert == nil && key == nil {
		return nil, err
	}
	settings := &tls.Config{InsecureSkipVerify: skip}
	if ca != nil {
		// Beside the system's roots, since a registry may redirect to a public store.
		if settings.RootCAs, err = x509.SystemCertPool(); err != nil {
			return nil, fields["ca_file"].errorf("cannot read the system's roots: %w", err)
		}
		if !settings.RootCAs.AppendCertsFromPEM(ca) {
			return nil, fields["ca_file"].errorf("ca_file holds no certificate in PEM")
		}
	}
	if (cert == nil) != (key == nil) {
		return nil, section.errorf("set both cert_file and key_file, or neither")
	}
	if cert != nil {
		pair, err := tls.X509KeyPair(cert, key)
		if err != nil {
			return nil, fields["cert_file"].errorf("cert_file and key_file are no pair: %w", err)
		}
		settings.Certificates = []tls.Certificate{pair}
	}
	return settings, nil
}

// readPEM returns nil only if no file is named. A relative path starts at registries.yaml.
func readPEM(field value) ([]byte, error) {
	path, err := field.text()
	if path == "" {
		return nil, err
	}
	if strings.Contains(path, "-----BEGIN") {
		return nil, field.errorf("%s is the path of a file, not its content", field.key)
	}
	if !filepath.IsAbs(path) {
		path = filepath.Join(filepath.Dir(field.file), path)
	}
	text, err := textfile.Read(path, maxFileSize)
	if err != nil {
		// Not wrapped, or it would pass for the absence of registries.yaml itself.
		return nil, field.errorf("%s: %s", field.key, plaintext.Line(err.Error(), 300))
	}
	return append(text, '\n'), nil
}
