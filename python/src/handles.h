/* The handles of c10d's reconfiguration. Each has its context's address, so a team that is made of
 * them needs no store. */
#ifndef TUTTI_TORCH_HANDLES_H
#define TUTTI_TORCH_HANDLES_H

#include "context.h"

#include <c10/util/hash.h>

#include <charconv>
#include <vector>

namespace tutti
{

class Handles
{
public:
    /* "tutti:", the address in hexadecimal, and a word that tells a process's groups apart. */
    static std::string make(const std::string &word)
    {
        ucc_context_attr_t attr = {.mask = UCC_CONTEXT_ATTR_FIELD_CTX_ADDR |
                                           UCC_CONTEXT_ATTR_FIELD_CTX_ADDR_LEN};
        std::string        text(PREFIX);
        check(ucc_context_get_attr(share_context().get(), &attr));
        for (const uint8_t byte :
             c10::ArrayRef(static_cast<uint8_t *>(attr.ctx_addr), attr.ctx_addr_len))
            text += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
        return c10::str(text, ':', word, ':', checksum(c10::str(text, ':', word)));
    }

    Handles(const std::vector<std::string> &handles, const std::string &ours, int64_t uuid)
        : rank(int(std::ranges::find(handles, ours) - handles.begin())), size(int(handles.size())),
          id_(std::stoull(checksum(c10::str(uuid, c10::Join(",", handles))), nullptr, 16))
    {
        TORCH_CHECK_VALUE(rank < size, "the handles lack this rank's own");
        for (const std::string &handle : handles) {
            const size_t end = handle.rfind(':');
            TORCH_CHECK_VALUE(handle.starts_with(PREFIX) &&
                                  handle.substr(end + 1) == checksum(handle.substr(0, end)),
                              "a handle is not Tutti's, or is damaged");
            std::string address;
            for (const char *at = &handle[PREFIX.size()]; at[0] != ':' && at[1]; at += 2) {
                uint8_t byte = 0;
                std::from_chars(at, at + 2, byte, 16);
                address += char(byte);
            }
            TORCH_CHECK_VALUE(!std::ranges::count(addresses_, address),
                              "a process has two handles");
            addresses_.push_back(address);
        }
    }

    /* What the library gathers is each context's address, cut or padded to one length. */
    ucc_team_h post(ucc_context_h context)
    {
        const auto allgather = [](void *, void *all, size_t bytes, void *self, void **) {
            char *block = static_cast<char *>(all);
            for (std::string address : static_cast<Handles *>(self)->addresses_) {
                address.resize(bytes);
                block = std::ranges::copy(address, block).out;
            }
            return UCC_OK;
        };
        const auto              done   = [](void *) { return UCC_OK; };
        const ucc_team_params_t params = {
            .mask = UCC_TEAM_PARAM_FIELD_OOB | UCC_TEAM_PARAM_FIELD_ID,
            .oob  = {allgather, done, done, this, uint32_t(size), uint32_t(rank)},
            .id   = id_};
        ucc_team_h team;
        check(ucc_team_create_post(&context, 1, &params, &team));
        return team;
    }

    const int rank, size;

private:
    static constexpr std::string_view PREFIX = "tutti:";

    static std::string checksum(const std::string &text)
    {
        return c10::sha1(text).str().substr(0, 16);
    }

    const uint64_t           id_;
    std::vector<std::string> addresses_;
};

} // namespace tutti

#endif
