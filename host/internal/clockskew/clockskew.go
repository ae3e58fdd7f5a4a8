// Package clockskew tells a wrong clock from a wrong certificate.
package clockskew

import (
	"crypto/x509"
	"fmt"
	"time"
)

// Explain returns an error that names the clock if a server's certificate
// fails now but passes at another time, and otherwise nil.
func Explain(cert *x509.Certificate, options x509.VerifyOptions, now time.Time) error {
	for _, options.CurrentTime = range []time.Time{cert.NotBefore, cert.NotAfter} {
		if _, err := cert.Verify(options); err != nil {
			continue
		}
		const cure = "set the clock, for example by turning on NTP"
		if at := now.UTC().Format(time.RFC3339); now.Before(cert.NotBefore) {
			return fmt.Errorf("this machine's clock says %s, but the server's certificate begins at %s; %s", at, cert.NotBefore.UTC().Format(time.RFC3339), cure)
		} else if now.After(cert.NotAfter) {
			return fmt.Errorf("this machine's clock says %s, but the server's certificate ended at %s; if the clock is wrong, %s; else run postern certificate check on the server", at, cert.NotAfter.UTC().Format(time.RFC3339), cure)
		}
	}
	return nil
}
