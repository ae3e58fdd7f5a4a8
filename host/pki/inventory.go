package pki

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// caWarning is how long before its end a CA counts as a fault. No CA is renewed unasked.
const caWarning = 90 * 24 * time.Hour

// Info describes one certificate file.
type Info struct {
	File    string    `json:"file"`
	Subject string    `json:"subject,omitempty"`
	CA      bool      `json:"ca"`
	Expires time.Time `json:"expires,omitzero"`
	// Problem is empty if all is well.
	Problem string `json:"problem,omitempty"`
}

// Inventory describes each .crt file directly in dirs. A directory may be missing.
func Inventory(now time.Time, dirs ...string) ([]Info, error) {
	var infos []Info
	for _, dir := range dirs {
		entries, err := os.ReadDir(dir)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for _, entry := range entries {
			if strings.HasSuffix(entry.Name(), ".crt") {
				infos = append(infos, inspect(filepath.Join(dir, entry.Name()), now))
			}
		}
	}
	return infos, nil
}

func inspect(file string, now time.Time) Info {
	text, err := os.ReadFile(file)
	if err != nil {
		return Info{File: file, Problem: err.Error()}
	}
	cert, err := ParseCert(text)
	if err != nil {
		return Info{File: file, Problem: "damaged: " + err.Error()}
	}
	info := Info{File: file, Subject: cert.Subject.CommonName, CA: cert.IsCA, Expires: cert.NotAfter}
	left := cert.NotAfter.Sub(now)
	switch {
	case left < 0:
		info.Problem = "expired"
	case now.Before(cert.NotBefore):
		info.Problem = "not valid yet; check this machine's clock"
	case cert.IsCA && left < caWarning:
		info.Problem = "the CA expires within 90 days"
	case !cert.IsCA && left < cert.NotAfter.Sub(RenewAt(cert))/2:
		info.Problem = "renewal is overdue"
	}
	return info
}
