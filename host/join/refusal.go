package join

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/tunnel"
)

// A Refusal is a server's "no", with the cause and the cure.
type Refusal struct {
	Status  int
	Message string
}

func (r *Refusal) Error() string { return r.Message }

// Is lets the tunnel tell a fault of the server from a fault of the credentials.
func (r *Refusal) Is(target error) bool { return target == tunnel.ErrTryLater && !r.final() }

func (r *Refusal) final() bool {
	return r.Status < http.StatusInternalServerError && r.Status != http.StatusTooManyRequests
}

func refuse(status int, format string, args ...any) error {
	return &Refusal{Status: status, Message: fmt.Sprintf(format, args...)}
}

// Final reports whether err will stay the same until an operator acts.
func Final(err error) bool {
	var refusal *Refusal
	return errors.As(err, &refusal) && refusal.final()
}

// Check returns nil for a 2xx answer. Otherwise it closes the answer and returns a *Refusal.
func Check(response *http.Response) error {
	if response.StatusCode/100 == 2 {
		return nil
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(io.LimitReader(response.Body, 2048))
	message := plaintext.Line(strings.TrimSpace(string(text)), 1024)
	if message == "" {
		message = http.StatusText(response.StatusCode)
	}
	return &Refusal{response.StatusCode, message}
}
