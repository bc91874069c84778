/* PyTorch's types and operations in UCC's terms. Only reductions need them: the rest moves bytes.
 */
#ifndef TUTTI_TORCH_REDUCTION_H
#define TUTTI_TORCH_REDUCTION_H

#include "context.h"

#include <ATen/ATen.h>
#include <torch/csrc/distributed/c10d/Types.hpp>

namespace tutti
{

class Reduction
{
    using Op = c10d::ReduceOp;

public:
    Reduction(const Op &asked, at::ScalarType given)
        : type(widened(given)), datatype(datatype_of(type)), op(op_of(asked, given))
    {
        if (asked.op_ == Op::PREMUL_SUM) {
            factor_ = dynamic_cast<c10d::NCCLPreMulSumSupplement *>(asked.supplement_.get());
            TORCH_CHECK_VALUE(factor_, "PREMUL_SUM needs a factor");
            TORCH_CHECK_TYPE(!at::isIntegralType(given, true), "PREMUL_SUM does not take ", given);
        }
    }

    bool scales() const { return factor_; }

    /* What this rank puts in. */
    at::Tensor scaled(const at::Tensor &dense) const
    {
        if (!factor_)
            return dense;
        const at::Tensor &factor = factor_->tensor_factor;
        return factor.defined() ? dense * factor.to(dense.options()).reshape({})
                                : dense * factor_->double_factor;
    }

    const at::ScalarType     type; /* The one that is reduced in. */
    const ucc_datatype_t     datatype;
    const ucc_reduction_op_t op;

private:
    static at::ScalarType widened(at::ScalarType type)
    {
        if (at::isFloat8Type(type))
            return at::kFloat;
        return at::isComplexType(type) && type != at::kComplexDouble ? at::kComplexFloat : type;
    }

    static ucc_datatype_t datatype_of(at::ScalarType type)
    {
        static constexpr std::pair<at::ScalarType, ucc_datatype_t> datatypes[] = {
            {at::kFloat, UCC_DT_FLOAT32},
            {at::kBFloat16, UCC_DT_BFLOAT16},
            {at::kHalf, UCC_DT_FLOAT16},
            {at::kDouble, UCC_DT_FLOAT64},
            {at::kLong, UCC_DT_INT64},
            {at::kInt, UCC_DT_INT32},
            {at::kShort, UCC_DT_INT16},
            {at::kChar, UCC_DT_INT8},
            {at::kUInt64, UCC_DT_UINT64},
            {at::kUInt32, UCC_DT_UINT32},
            {at::kUInt16, UCC_DT_UINT16},
            {at::kByte, UCC_DT_UINT8},
            {at::kBool, UCC_DT_UINT8},
            {at::kComplexFloat, UCC_DT_FLOAT32_COMPLEX},
            {at::kComplexDouble, UCC_DT_FLOAT64_COMPLEX},
        };
        for (const auto &[theirs, ours] : datatypes)
            if (theirs == type)
                return ours;
        C10_THROW_ERROR(TypeError, c10::str(type, " has no arithmetic, so it cannot be reduced"));
    }

    static ucc_reduction_op_t op_of(const Op &asked, at::ScalarType type)
    {
        switch (asked.op_) {
        case Op::SUM:
        case Op::PREMUL_SUM:
            return type == at::kBool ? UCC_OP_LOR : UCC_OP_SUM;
        case Op::AVG:
            TORCH_CHECK_TYPE(type != at::kBool, "AVG does not take Bool");
            return UCC_OP_AVG;
        case Op::PRODUCT:
            return UCC_OP_PROD;
        case Op::MIN:
            return UCC_OP_MIN;
        case Op::MAX:
            return UCC_OP_MAX;
        case Op::BAND:
            return UCC_OP_BAND;
        case Op::BOR:
            return UCC_OP_BOR;
        case Op::BXOR:
            return UCC_OP_BXOR;
        default:
            C10_THROW_ERROR(ValueError, c10::str(int(asked.op_), " is no ReduceOp"));
        }
    }

    const c10d::NCCLPreMulSumSupplement *factor_ = nullptr;
};

} // namespace tutti

#endif
