package join

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/postern-project/postern/host/join/internal/admit"
)

func refuse(status int, format string, args ...any) error {
	return &Refusal{Status: status, Message: fmt.Sprintf(format, args...)}
}

// asRefusal takes any other error for a fault of the datastore, which may pass.
func asRefusal(err error) *Refusal {
	var refusal *Refusal
	if errors.As(err, &refusal) {
		return refusal
	}
	if denied, ok := errors.AsType[*admit.Denied](err); ok {
		return (*Refusal)(denied)
	}
	return &Refusal{Status: http.StatusServiceUnavailable, Message: "the server cannot reach its datastore: " + err.Error()}
}
