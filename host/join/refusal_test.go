package join

import (
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/tunnel"
)

func TestOnlyTheServersOwnFaultsAreWorthRetrying(t *testing.T) {
	for status, final := range map[int]bool{400: true, 401: true, 403: true, 429: false, 503: false} {
		err := Check(&http.Response{StatusCode: status, Body: io.NopCloser(strings.NewReader("no\x1b[2J\n"))})
		if Final(err) != final || errors.Is(err, tunnel.ErrTryLater) == final || err.Error() != "no?[2J" {
			t.Errorf("status %d: %q, final %v", status, err, Final(err))
		}
	}
}
